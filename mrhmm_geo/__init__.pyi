from .analysis.areas import Areas as Areas
from .analysis.areas import ZoneAreas as ZoneAreas
from .analysis.change import Comparison as Comparison
from .analysis.estimates import StratifiedEvaluation as StratifiedEvaluation
from .analysis.polygons import PolygonFile as PolygonFile
from .analysis.sampling import SampleFile as SampleFile
from .api.areas import areas as areas
from .api.classify import classify as classify
from .api.compare import compare as compare
from .api.evaluate import evaluate as evaluate
from .api.featurize import featurize as featurize
from .api.open_mosaic import open_mosaic as open_mosaic
from .api.polygons import polygons as polygons
from .api.predict import predict as predict
from .api.review import Review as Review
from .api.review import review as review
from .api.sample import sample as sample
from .api.step import Summary as Summary
from .api.train import train as train
from .errors import InputError as InputError
from .jobs.runner import JobResult as JobResult
from .jobs.runner import run as run
from .metrics import Evaluation as Evaluation
from .model.model import Model as Model
from .report.plot import plot_map as plot_map

__version__: str
