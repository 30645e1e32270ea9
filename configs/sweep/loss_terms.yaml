# INSURE without each term of its loss, then with the disentanglement loss alone. 96 runs. The report's table is `loss_terms`.
datasets: [pacs]
methods: [insure]
seeds: [0, 1, 2]
targets: [art_painting, cartoon, photo, sketch]
variants:
  - {}
  - {model.domain_weight: 0}
  - {model.bottleneck_weight: 0}
  - {model.class_sufficiency_weight: 0}
  - {model.domain_sufficiency_weight: 0}
  - {model.purification_weight: 0}
  - {model.sparsity_weight: 0}
  - model.class_sufficiency_weight: 0
    model.domain_sufficiency_weight: 0
    model.purification_weight: 0
    model.sparsity_weight: 0
