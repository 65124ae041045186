"""Create the tables, with some tea to sell."""

# Django ships no types.
# mypy: allow-subclassing-any

from django.db import migrations, models


class Migration(migrations.Migration):
    """The first schema."""

    initial = True

    operations = (
        migrations.CreateModel(
            name="Product",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("product", models.ForeignKey("shop.Product", models.PROTECT)),
                ("quantity", models.PositiveIntegerField()),
            ],
        ),
        migrations.RunSQL("INSERT INTO shop_product VALUES ('tea', 100)", migrations.RunSQL.noop),
    )
