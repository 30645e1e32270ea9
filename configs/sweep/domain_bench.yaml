# Domain Bench: 11 datasets x 3 methods x 5 seeds = 165 runs.
datasets: [butterfly, cards, colon, eurosat, fashion, food, garbage, plant, rock, tissue, yoga]
methods: [ce_resnet, ce_dinov2, supcon]
seeds: [0, 1, 2, 3, 4]
