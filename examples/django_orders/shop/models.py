"""What the shop has, and what it has sold."""

# Django ships no types.
# mypy: allow-subclassing-any

from django.db import models


class Product(models.Model):
    """Something on the shelf."""

    name = models.TextField(primary_key=True)
    stock = models.PositiveIntegerField()


class Order(models.Model):
    """A sale, which must not be made twice because a client retried."""

    id = models.BigAutoField(primary_key=True)
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    quantity = models.PositiveIntegerField()
