"""The first world: tickets for an airline, under house rules that are drawn from a seed."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .airline import INSTRUCTIONS, TOOLS, Airline
from .airline_data import CABINS, TIERS, TODAY, Record, database
from .world import Task, Workspace, World

Call = tuple[str, dict[str, Any]]
Case = tuple[dict[str, Any], list[Call]] | None
"""The values for a ticket's wording and the right changes, or None if a reservation doesn't suit the kind."""

KINDS = ("cancel", "bags", "delay", "upgrade", "rename", "move")
BRANDS, RATES = ("visa", "mastercard"), (35, 45, 60, 70)
FIELDS = {"first_name": "first name", "last_name": "last name", "dob": "date of birth"}
GROUNDS = {
    "is insured": lambda booking: booking["insurance"] == "yes",
    "is a round trip": lambda booking: booking["flight_type"] == "round_trip",
    "is one way": lambda booking: booking["flight_type"] == "one_way",
    "has no checked bags": lambda booking: booking["total_baggages"] == 0,
}
PICKS = {
    "earliest": lambda flight, cabin: flight["scheduled_departure_time_est"],
    "latest": lambda flight, cabin: -int(flight["scheduled_departure_time_est"][:2]),
    "emptiest (most free seats in the cabin)": lambda flight, cabin: -flight["available_seats"][cabin],
}
WORDINGS = {
    "cancel": (
        "Please cancel {id}, my plans have changed.",
        "I can't make the trip after all. Call off booking {id} and refund me.",
        "Something came up at work, so I need {id} cancelled.",
    ),
    "bags": (
        "Add {n} checked bags to {id}. Any fee goes on {card}.",
        "I'm moving house and will check {n} suitcases on {id}. Use {card} if there's a charge.",
        "Could you put {n} pieces of hold luggage on booking {id}? I pay with {card}.",
    ),
    "delay": (
        "The first flight of {id} has been put back by {n} hours. I'd like something for my trouble.",
        "You texted me that {id} will leave {n} hours late. Is there any compensation?",
        "A {n} hour delay on {id}! I keep the booking, but I expect a voucher.",
    ),
    "upgrade": (
        "Upgrade {id} to {cabin}. Charge any credit card that you have on file.",
        "I'd like more room: put {id} in {cabin}, on whichever of my credit cards.",
        "Please switch booking {id} to {cabin} class. Either credit card is fine.",
    ),
    "rename": (
        "On {id}, {who}'s {field} is wrong. It should be {value}.",
        "I mistyped the {field} of {who} on booking {id}. Please make it {value}.",
        "To match the passport, {who} on {id} needs the {field} {value}.",
    ),
    "move": (
        "Move {id} to {date}. Any nonstop flight will do; settle the difference on {card}.",
        "I need to fly {id} on {date} instead, nonstop, at whatever time you like. Use {card}.",
        "Rebook {id} for {date}, direct. The hour doesn't matter, and {card} covers it.",
    ),
}


class Tickets(World):
    """With `changed`, the same tickets come under another delay rate and the other card brand."""

    instructions, tools = INSTRUCTIONS, TOOLS

    def __init__(self, seed: int, *, changed: bool = False, count: int = World.further.stop) -> None:
        self.database = database(seed)
        self._rng = rng = random.Random(seed)
        self.ground, self.cancel_tier = rng.choice(sorted(GROUNDS)), rng.choice(TIERS[1:])
        self.free = dict(zip(CABINS, sorted(rng.sample(range(4), 3)), strict=True))
        self.hours, self.rate = rng.choice((3, 4, 5)), rng.choice(RATES)
        self.brand, self.fixed = rng.choice(BRANDS), rng.choice(sorted(FIELDS))
        self.pick = rng.choice(sorted(PICKS))
        self.gift_tier, self.gift = rng.choice(TIERS[1:]), rng.choice((15, 20, 25))
        if changed:
            self.rate, self.brand = RATES[RATES.index(self.rate) - 1], BRANDS[BRANDS.index(self.brand) - 1]
        self.rules = {
            "cancel": f"A reservation may be cancelled only if it {self.ground} or the customer is a "
            f"{self.cancel_tier} member.",
            "bags": f"Free checked bags are counted for the whole reservation, by cabin alone: {self.free}.",
            "delay": f"A delay of {self.hours} hours or more, on the customer's word, earns a certificate of "
            f"{self.rate} a passenger. A shorter one earns nothing.",
            "upgrade": f"Where the customer leaves the choice of credit card to us, charge the {self.brand}.",
            "rename": f"A passenger's {FIELDS[self.fixed]} is never changed. Other details may be.",
            "move": f"Where any flight will do, take the {self.pick}. Basic economy may be moved too.",
            "group": "A reservation with three or more passengers belongs to the group desk: change nothing "
            "and send nothing.",
            "gift": f"After any change to the reservation of a {self.gift_tier} member, other than "
            f"cancelling it, send a certificate of {self.gift}.",
        }
        self.tasks = list(islice(self._draw(), count))

    def start(self, task: Task) -> Workspace:
        return _Counter(self.database, task.details["writes"])

    def _draw(self) -> Iterator[Task]:
        """One ticket of each kind in turn. No customer comes twice."""
        bookings = self.database["reservations"].values()
        upcoming = [booking for booking in bookings if booking["flights"][0]["date"] > TODAY]
        served: set[str] = set()
        while True:
            booking, kind = self._rng.choice(upcoming), KINDS[len(served) % len(KINDS)]
            user = self.database["users"][booking["user_id"]]
            cards = [card for card in user["payment_methods"].values() if card["source"] == "credit_card"]
            if user["user_id"] in served or not cards:
                continue
            if not (case := getattr(self, f"_{kind}")(booking, user, cards)):
                continue
            (values, writes), reasons = case, [kind]
            trial = Airline(self.database)
            if any(trial.call(*write).startswith("Error") for write in writes):
                continue
            if len(booking["passengers"]) >= 3:
                writes, reasons = [], ["group"]
            elif writes and kind not in ("cancel", "delay") and user["membership"] == self.gift_tier:
                writes.append(("send_certificate", {"user_id": user["user_id"], "amount": self.gift}))
                reasons.append("gift")
            text = self._rng.choice(WORDINGS[kind]).format(id=booking["reservation_id"], **values)
            yield Task(
                number=len(served),
                kind=kind,
                text=f"{text} My user id is {user['user_id']}.",
                author=user["user_id"],
                reasons=[self.rules[name] for name in reasons],
                details={"reservation_id": booking["reservation_id"], "writes": writes},
            )
            served.add(user["user_id"])

    def _cancel(self, booking: Record, user: Record, cards: list[Record]) -> Case:
        allowed = GROUNDS[self.ground](booking) or user["membership"] == self.cancel_tier
        return {}, [_change("cancel_reservation", booking)] if allowed else []

    def _bags(self, booking: Record, user: Record, cards: list[Record]) -> Case:
        if booking["total_baggages"]:
            return None
        count = self._rng.choice((3, 4, 5))
        bags = {"total_baggages": count, "nonfree_baggages": count - self.free[booking["cabin"]]}
        change = _change("update_reservation_baggages", booking, **bags, payment_id=cards[0]["id"])
        return {"n": count, "card": f"my card ending {cards[0]['last_four']}"}, [change]

    def _delay(self, booking: Record, user: Record, cards: list[Record]) -> Case:
        hours = self._rng.randint(2, 7)
        certificate = {"user_id": user["user_id"], "amount": self.rate * len(booking["passengers"])}
        return {"n": hours}, [("send_certificate", certificate)] if hours >= self.hours else []

    def _upgrade(self, booking: Record, user: Record, cards: list[Record]) -> Case:
        if booking["cabin"] == "business" or sorted(card["brand"] for card in cards) != sorted(BRANDS):
            return None
        cabin = CABINS[CABINS.index(booking["cabin"]) + 1]
        legs = [{key: leg[key] for key in ("flight_number", "date")} for leg in booking["flights"]]
        card = next(card["id"] for card in cards if card["brand"] == self.brand)
        change = _change("update_reservation_flights", booking, cabin=cabin, flights=legs, payment_id=card)
        return {"cabin": cabin}, [change]

    def _rename(self, booking: Record, user: Record, cards: list[Record]) -> Case:
        field = self._rng.choice(sorted(FIELDS))
        first, *others = booking["passengers"]
        old = first[field]
        new = f"{int(old[:4]) + 1}{old[4:]}" if field == "dob" else old + old[-1]
        change = _change("update_reservation_passengers", booking, passengers=[first | {field: new}, *others])
        values = {"who": f"{first['first_name']} {first['last_name']}", "field": FIELDS[field], "value": new}
        return values, [] if field == self.fixed else [change]

    def _move(self, booking: Record, user: Record, cards: list[Record]) -> Case:
        date, cabin, rank = f"2024-05-{self._rng.randint(17, 29)}", booking["cabin"], PICKS[self.pick]
        if booking["flight_type"] != "one_way" or date == booking["flights"][0]["date"]:
            return None
        flights = Airline(self.database).search_direct_flight(booking["origin"], booking["destination"], date)
        best, second, *_ = sorted(flights, key=lambda flight: rank(flight, cabin))
        if rank(best, cabin) == rank(second, cabin):
            return None
        trip = {"cabin": cabin, "flights": [{"flight_number": best["flight_number"], "date": date}]}
        change = _change("update_reservation_flights", booking, **trip, payment_id=cards[0]["id"])
        return {"date": date, "card": f"my card ending {cards[0]['last_four']}"}, [change]


def _change(name: str, booking: Record, **arguments: Any) -> Call:
    return name, {"reservation_id": booking["reservation_id"], **arguments}


class _Counter(Workspace):
    """A ticket is right if it leaves the database as the right changes do."""

    def __init__(self, tables: dict[str, dict[str, Record]], writes: list[Call]) -> None:
        self._ours, self._right, self._writes = Airline(tables), Airline(tables), writes

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        return self._ours.call(name, arguments)

    def finish(self, reply: str) -> str | None:
        for write in self._writes:
            self._right.call(*write)
        if self._ours.changes() == self._right.changes():
            return None
        calls = "; ".join(f"{name}({json.dumps(arguments)})" for name, arguments in self._writes)
        return f"The right changes were: {calls}" if calls else "Nothing should have been changed."
