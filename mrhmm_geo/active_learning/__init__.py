"""Active learning: selecting where to label next, and the layers of the review that shows it."""
