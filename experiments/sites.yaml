# For your own images: each site gets the best part of a pretrained ResNet-18 within its budget.
defaults:
  - override /mode: personalized
  - override /dataset: folder
  - override /space: resnet
  - override /search: evolution

dataset: { image_size: 64 }
pretrained: true
closed_form_head: true
keep_better: "${by:${mode.name},{personalized: true, else: false}}"
optimizer: adamw
lr: 0.001
retrain: { lr: "${lr}" }
rounds: 6
eval_every: 6
batch_size: 32
select: balanced_accuracy
