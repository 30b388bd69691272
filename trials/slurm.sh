#!/bin/bash
# A SLURM of one node runs deploy/slurm.sh, and then a job whose workers dask-jobqueue submits.
# As root, with Debian's slurmctld, slurmd, slurm-client and munge, and with mrhmm-geo on the PATH
# and dask-jobqueue installed beside it:
#     trials/isolated.sh trials/slurm.sh IMAGES_FOLDER MODEL.npz
set -euo pipefail
: "${TRIAL_IS_ISOLATED:?Start this through trials/isolated.sh}"

images=$(realpath "${1:?Give a directory of imagery}") model=$(realpath "${2:?Give a model}")
deploy=$(realpath "$(dirname "$0")/../deploy")
cd "$(mktemp -d -t slurm-trial-XXXXXX)"
echo "Logs are in $PWD."

# SLURM resolves names only for a kind of address that the host has beside loopback.
ip link add trial type bridge
ip address add 10.77.0.1/24 dev trial
ip link set trial up

mkdir /run/munge state spool
mungekey --create --keyfile munge.key
munged --force --key-file munge.key --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"

export SLURM_CONF=$PWD/slurm.conf
cat > slurm.conf <<END
ClusterName=trial
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2 RealMemory=16000
PartitionName=all Nodes=localhost Default=YES State=UP
END
slurmctld
slurmd

job() {
    printf 'images = "%s"\nmodel = "%s"\noutput = "%s.tif"\n' "$images" "$model" "$1" > "$1.toml"
    cat >> "$1.toml"
}

echo "A batch job"
job batch < /dev/null
timeout 900 sbatch --wait --cpus-per-task 1 --output batch.log "$deploy/slurm.sh" "$PWD/batch.toml"
cat batch.log

echo "Workers from dask-jobqueue"
job queue <<END
tile_size = 256

[cluster]
class = "dask_jobqueue.SLURMCluster"
scale = 2
timeout = 600

[cluster.arguments]
cores = 1
processes = 1
memory = "2GB"
scheduler_options = { host = "127.0.0.1", dashboard_address = "127.0.0.1:0" }
END
mrhmm-geo run queue.toml

for _ in {1..60}; do [[ -z $(squeue --noheader) ]] || sleep 1; done
[[ -z $(squeue --noheader) ]]
echo "No worker is left in the queue."
python - <<END
import rasterio
assert (rasterio.open("batch.tif").read() == rasterio.open("queue.tif").read()).all()
print("The two maps are equal.")
END
