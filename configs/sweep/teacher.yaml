# Teacher-guided training against cross-entropy, on its paper's eight datasets: 80 runs. The report's table is `comparison`.
datasets: [colon, eurosat, fashion, food, garbage, rock, tissue, yoga]
methods: [ce_resnet, tgt]
seeds: [0, 1, 2, 3, 4]
flags: [--ood.detectors+, vim, --ood.detectors+, disagreement]
