# @package _global_
# The paper's best learning rates, with the rounds that it gives for CIFAR-10.
# It gives no rate for MAML or for training alone.
rounds: "${by:${baseline.name},{ditto: 3000, local: 3000, perfedavg: 3000, else: 500}}"
lr: "${by:${baseline.name},{ditto: 0.001, local: 0.001, perfedavg: 0.003, maml: 0.003, else: 0.1}}"
alpha_lr: 3.0e-4
batch_size: 32
eval_every: 10
clients_per_round: "${min:5,${by:${partition.name},{natural: 5, auto: 5, else: ${partition.clients}}}}"
model: { channels: 16, cells: 8 }
retrain: { rounds: 500, lr: 0.1 }
