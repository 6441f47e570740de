# Accuracy against ε on digits. The noise is added once to the sum, so it uses many small clients.
defaults:
  - override /partition: iid
  - override /privacy: dp

partition: { clients: 100 }
model: { channels: 8, cells: 1 }
rounds: 4
alpha_lr: 0.05
lr: 0.5
eval_every: 10
retrain: { rounds: 40, lr: 0.5 }
privacy: { clip: 0.3, alpha_share: 0.7 }

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      privacy.epsilon: 4,16,64
      seed: 0,1,2
