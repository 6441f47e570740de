# For your own images: each site gets the best pretrained network within its budget.
# With space=resnet, or a baseline on a fixed network, each `else` gives the recipe for a ResNet-18.
defaults:
  - override /mode: personalized
  - override /dataset: folder
  - override /space: backbones
  - override /search: "${by:${space},{backbones: halving, else: evolution}}"

dataset:
  image_size: >-
    ${by:${space.name}-${baseline.name},{backbones-fednas: 224, backbones-local: 224, else: 64}}
pretrained: true
closed_form_head: true
keep_better: "${by:${mode.name},{personalized: true, else: false}}"
optimizer: adamw
lr: >-
  ${by:${tuning},{auto: 3.0e-4, lora: 3.0e-4, else:
  ${by:${space.name}-${baseline.name},{backbones-fednas: 3.0e-5, backbones-local: 3.0e-5, else: 0.001}}}}
retrain: { lr: "${lr}" }
rounds: 6
eval_every: "${by:${space.name}-${baseline.name},{backbones-fednas: 1, backbones-local: 1, else: 6}}"
batch_size: 32
select: balanced_accuracy
