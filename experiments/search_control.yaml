# A positive control: only a cell with a wide receptive field can solve this task, so a search must find one.
# control.py compares it with random cells, and gives two groups of clients different needs.
defaults:
  - override /dataset: echoes

dataset: { decoding: 3 } # the version of the reading rules that made the splits of the recorded tables
model: { channels: 4, cells: 1 }
rounds: 20
eval_every: 20
lr: 0.1
alpha_lr: 0.03
retrain: { rounds: 12, lr: "${lr}" }
