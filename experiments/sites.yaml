# For your own images: each site gets the best pretrained network within its budget.
# With space=resnet, or a baseline on a fixed network, each `else` gives the recipe for a ResNet-18.
defaults:
  - override /mode: personalized
  - override /dataset: folder
  - override /space: backbones
  - override /search: "${by:${space},{backbones: halving, else: evolution}}"

dataset:
  # As large as the largest candidate takes them.
  image_size: "${largest:${by:${baseline.name},{fednas: ${oc.select:space.sizes,64}, local: ${oc.select:space.sizes,64}, else: 64}}}"
rounds: "${by:${space.name}-${baseline.name},{backbones-fednas: 2, backbones-local: 2, else: 6}}"
eval_every: "${by:${space.name}-${baseline.name},{backbones-fednas: 1, backbones-local: 1, else: 6}}"
lr: "${by:${space.name}-${baseline.name}-${tuning},{backbones-fednas-full: 1.0e-4, backbones-local-full: 1.0e-4, else: 0.001}}"
pretrained: true
closed_form_head: true
keep_better: "${by:${mode.name},{personalized: true, else: false}}"
optimizer: adamw
retrain: { lr: "${lr}" }
batch_size: 32
select: balanced_accuracy
