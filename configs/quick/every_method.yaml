# What `quick: true` sets for every method, beside that method's `quick_recipe`.
data:
  max_images: 4000
ood:
  filter_image_size: 112
  sweep_k: false
  max_images: 300
  curve_images: 250
  every_n_epochs: 2
