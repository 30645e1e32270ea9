# A real result in minutes on two cores. The values are in quick/, and in each method's `quick_recipe`.
quick: true
