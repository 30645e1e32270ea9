# INSURE, Tables VII and VIII: five seeds, on the paper's four datasets. 90 runs. The report's table is `seed_spread`.
datasets: [pacs, office_home, terra_incognita, domain_net]
methods: [insure]
seeds: [0, 1, 2, 3, 4]
targets:
  pacs: [art_painting, cartoon, photo, sketch]
  office_home: [Art, Clipart, Product, Real World]
  terra_incognita: [location_100, location_38, location_43, location_46]
  domain_net: [clipart, infograph, painting, quickdraw, real, sketch]
