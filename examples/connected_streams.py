"""Two streams share keyed state: each order is matched with its payment, in either arrival order."""

from dataclasses import dataclass

import tidegate as tg


@dataclass
class Order:
    id: int
    item: str


@dataclass
class Payment:
    order: int
    amount: int


class Match(tg.CoProcessFunction[Order, Payment, str]):
    order = tg.ValueState[Order]()
    payment = tg.ValueState[Payment]()

    def process_element1(self, order, ctx):
        self.order.update(order)
        return self.emit_if_matched()

    def process_element2(self, payment, ctx):
        self.payment.update(payment)
        return self.emit_if_matched()

    def emit_if_matched(self):
        order, payment = self.order.value(), self.payment.value()
        if order and payment:
            self.order.clear()
            self.payment.clear()
            yield f"order {order.id}: {payment.amount} paid for {order.item}"


job = tg.Job("connected_streams", parallelism=2)
orders = job.read([Order(1, "a lamp"), Order(2, "a desk"), Order(3, "a chair")])
payments = job.read([Payment(3, 45), Payment(1, 20)])
orders.connect(payments).key_by("id", "order").process(Match()).print()
job.run()
