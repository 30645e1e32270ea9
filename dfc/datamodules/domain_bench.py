"""The eleven datasets of Domain Bench."""

from dfc.datamodules.single_domain import SingleDomainDataModule


class ButterflyDataModule(SingleDomainDataModule):
    name = "butterfly"


class CardsDataModule(SingleDomainDataModule):
    name = "cards"


class ColonDataModule(SingleDomainDataModule):
    name = "colon"


class EuroSATDataModule(SingleDomainDataModule):
    name = "eurosat"


class FashionDataModule(SingleDomainDataModule):
    name = "fashion"


class FoodDataModule(SingleDomainDataModule):
    name = "food"


class GarbageDataModule(SingleDomainDataModule):
    name = "garbage"


class PlantDataModule(SingleDomainDataModule):
    name = "plant"


class RockDataModule(SingleDomainDataModule):
    name = "rock"


class TissueDataModule(SingleDomainDataModule):
    name = "tissue"


class YogaDataModule(SingleDomainDataModule):
    name = "yoga"
