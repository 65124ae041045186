"""The order endpoint. It knows nothing about idempotency."""

# Django ships no types.
# mypy: allow-subclassing-any, allow-untyped-decorators

from http import HTTPStatus

from django import forms
from django.db import transaction
from django.db.models import F
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_POST

from shop.customers import customer
from shop.models import Order, Product


class OrderForm(forms.Form):
    """What a client sends."""

    product = forms.ModelChoiceField(Product.objects.all())
    quantity = forms.IntegerField(min_value=1, max_value=1000)


@require_POST
def place_order(request: HttpRequest) -> HttpResponse:
    """Record an order and take it out of stock."""
    if customer(request) is None:
        return JsonResponse({"errors": "Send your X-API-Key."}, status=HTTPStatus.FORBIDDEN)
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse({"errors": form.errors}, status=HTTPStatus.BAD_REQUEST)

    with transaction.atomic():
        order = Order.objects.create(**form.cleaned_data)
        enough = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
        if not enough.update(stock=F("stock") - order.quantity):
            transaction.set_rollback(True)
            return JsonResponse(
                {"errors": {"quantity": ["Not enough in stock."]}},
                status=HTTPStatus.BAD_REQUEST,
            )
    return JsonResponse({"order": order.id}, status=HTTPStatus.CREATED)
