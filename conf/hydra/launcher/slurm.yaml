# One GPU a job. At its time limit, or when pre-empted, a job is requeued and resumes.
defaults:
  - submitit_slurm

name: fednas
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 1440
max_num_timeout: 30 # requeues at the time limit; those after pre-emption are not counted
array_parallelism: 32
