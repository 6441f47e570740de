# For your own images: each site gets the best pretrained network within its budget.
# conf/recipe/by_space/sites has the size of the images, and what space=resnet needs otherwise.
defaults:
  - override /mode: personalized
  - override /dataset: folder
  - override /space: backbones

rounds: 2
eval_every: 1
pretrained: true
closed_form_head: true
optimizer: adamw
lr: 0.001
retrain: { lr: "${lr}" }
batch_size: 32
select: balanced_accuracy
