#!/bin/bash
# One run on one GPU, which requeues itself at the time limit and resumes. From the clone, with
# the virtual environment active:
#   sbatch experiments/slurm.sbatch dataset=cifar10 out=runs/cifar10
#SBATCH --job-name=fednas
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

if [[ " $* " == *" overwrite=true "* ]]; then
    echo "With overwrite=true, the run would start over each time it is requeued." >&2
    exit 1
fi

trap 'kill $!; wait $!; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
# In the background, because bash runs no trap while it waits for a foreground command.
python run.py "$@" &
wait $!
