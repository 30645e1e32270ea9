# LoRA on every block of DINOv2 ViT-S/14, under a cosine head. `layered@tuned` reads the tuned network.
method: lora
model:
  class_path: dfc.models.LoraModule
  init_args:
    backbone: facebook/dinov2-small
    weights: null
ood:
  detectors+: [layered@tuned]
recipe:  # the defaults, for whatever your own configs and flags leave open
  model:
    rank: 16
    patch_dropout: 0.5
    head_scale: 16.0
    head_lr: 3.0e-3
    warmup_steps: 10
    pretrained: true
    optimizer: adamw
    lr: 1.0e-3
    momentum: 0.9
    nesterov: true
    weight_decay: 0.01
    schedule: cosine
    final_lr: 0.0
    warmup_epochs: 0
    freeze_batch_norm: false
    average_from_step: null
  data:
    image_size: 224
    batch_size: 32
    augmentation: flip_zoom
  trainer:
    max_epochs: -1
    max_steps: 120
quick_recipe:  # the whole recipe, on smaller images
  model: {backbone: facebook/dinov2-small, optimizer: adamw, lr: 1.0e-3, warmup_epochs: 0}
  data: {image_size: 112, batch_size: 32}
  trainer: {max_epochs: -1, max_steps: 120}
  ood: {every_n_epochs: 0}  # a point of the curves costs as much as fifteen steps
