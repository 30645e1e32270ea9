"""The eleven datasets of Domain Bench."""

from dfc.datamodules.single_domain import SingleDomainDataModule


class ButterflyDataModule(SingleDomainDataModule):
    """Butterfly species."""

    name = "butterfly"


class CardsDataModule(SingleDomainDataModule):
    """Playing cards."""

    name = "cards"


class ColonDataModule(SingleDomainDataModule):
    """Colon pathology (PathMNIST)."""

    name = "colon"


class EuroSATDataModule(SingleDomainDataModule):
    """Satellite tiles."""

    name = "eurosat"


class FashionDataModule(SingleDomainDataModule):
    """Fashion-MNIST."""

    name = "fashion"


class FoodDataModule(SingleDomainDataModule):
    """Food-101."""

    name = "food"


class GarbageDataModule(SingleDomainDataModule):
    """RealWaste."""

    name = "garbage"


class PlantDataModule(SingleDomainDataModule):
    """PlantVillage's leaves."""

    name = "plant"


class RockDataModule(SingleDomainDataModule):
    """Kinds of rock."""

    name = "rock"


class TissueDataModule(SingleDomainDataModule):
    """Kidney cells (TissueMNIST)."""

    name = "tissue"


class YogaDataModule(SingleDomainDataModule):
    """Yoga poses."""

    name = "yoga"
