#!/bin/bash
# With mrhmm-geo on the PATH: sbatch deploy/slurm.sh /path/to/job.toml
# The job uses the cores of this allocation. For several nodes, set cluster.class in the job file
# to dask_jobqueue.SLURMCluster.
#SBATCH --job-name=mrhmm-geo
#SBATCH --dependency=singleton
#SBATCH --cpus-per-task=16
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# With exec, SLURM's SIGTERM reaches the command; a requeued job runs the remaining tiles.
exec mrhmm-geo run "${1:?Expected the path of a job file}"
