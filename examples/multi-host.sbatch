#!/bin/sh
# Trains on several nodes, and goes on after a preemption or the time limit:
#   sbatch [--nodes=N] [--gpus-per-node=G] examples/multi-host.sbatch PIPE [section.key=value]...
# gradpipe must be on PATH, and the run folder on a file system that the nodes share.
#SBATCH --job-name=gradpipe
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# One supervisor a node, which starts a trainer for each GPU.
#SBATCH --ntasks-per-node=1
# Leave enough seconds before the limit for a step and a checkpoint.
#SBATCH --signal=TERM@300

# After `gradpipe ctl stop` the job ends with 3, and stays stopped.
srun gradpipe run --ctl-stop-code=3 "$@"
code=$?

# 75: a signal stopped it, and it saved. A preemption or an scancel ends this script too, and Slurm decides what follows.
if [ "$code" = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
