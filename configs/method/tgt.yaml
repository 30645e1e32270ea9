# Teacher-guided training (Yang et al., arXiv 2603.11269): ce_resnet, plus a loss that keeps what DINOv2 sees.
method: tgt
model:
  class_path: dfc.models.TeacherGuidedModule
recipe:  # the defaults, for whatever your own configs and flags leave open
  model:
    teacher_weight: 1.0
    teacher: facebook/dinov2-small
    teacher_weights: null
    teacher_image_size: 224
    normalise_features: true
    pretrained: true
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    nesterov: true
    weight_decay: 5.0e-4
    schedule: cosine
    final_lr: 1.0e-6
    warmup_epochs: 0
    freeze_batch_norm: false
    average_from_step: null
  data:
    image_size: 64
    batch_size: 256
    augmentation: flip_crop
  trainer:
    max_epochs: 300
    max_steps: -1
quick_recipe:
  model: {backbone: resnet18.a1_in1k, optimizer: adamw, lr: 1.0e-3, warmup_epochs: 0, teacher_image_size: 112}
  data: {image_size: 64, batch_size: 64}
  trainer: {max_epochs: 6, max_steps: -1}
