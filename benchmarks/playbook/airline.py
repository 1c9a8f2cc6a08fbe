"""An airline's back office. Its tools enforce no house rule."""

import json
from collections import Counter
from copy import deepcopy
from typing import Any

from .airline_data import Record
from .world import record, tool

INSTRUCTIONS = """\
You work an airline's ticket queue. It is 2024-05-15 15:00 EST. You cannot talk to the customer. Carry out \
what the airline would allow and the customer would accept, and leave the rest undone. The airline has house \
rules, and the tools do not enforce them. Tools:
get_user_details(user_id); get_reservation_details(reservation_id); get_flight_status(flight_number, date)
search_direct_flight(origin, destination, date); search_onestop_flight(origin, destination, date)
cancel_reservation(reservation_id); send_certificate(user_id, amount)
update_reservation_flights(reservation_id, cabin, flights=[{flight_number, date}] for the whole trip, \
payment_id)
update_reservation_baggages(reservation_id, total_baggages, nonfree_baggages, payment_id)
update_reservation_passengers(reservation_id, passengers=[{first_name, last_name, dob}])
book_reservation(user_id, origin, destination, flight_type=one_way|round_trip, cabin, flights, passengers, \
payment_methods=[{payment_id, amount}], total_baggages, nonfree_baggages, insurance=yes|no)
Cabins are basic_economy, economy and business. Dates are YYYY-MM-DD."""

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_FLIGHTS = {"type": "array", "items": record(flight_number=_TEXT, date=_TEXT)}
_PEOPLE = {"type": "array", "items": record(first_name=_TEXT, last_name=_TEXT, dob=_TEXT)}
_BAGS = {"total_baggages": _NUMBER, "nonfree_baggages": _NUMBER}
TOOLS = [
    tool("get_user_details", user_id=_TEXT),
    tool("get_reservation_details", reservation_id=_TEXT),
    tool("get_flight_status", flight_number=_TEXT, date=_TEXT),
    tool("search_direct_flight", origin=_TEXT, destination=_TEXT, date=_TEXT),
    tool("search_onestop_flight", origin=_TEXT, destination=_TEXT, date=_TEXT),
    tool("cancel_reservation", reservation_id=_TEXT),
    tool("send_certificate", user_id=_TEXT, amount=_NUMBER),
    tool("update_reservation_flights", reservation_id=_TEXT, cabin=_TEXT, flights=_FLIGHTS, payment_id=_TEXT),
    tool("update_reservation_baggages", reservation_id=_TEXT, **_BAGS, payment_id=_TEXT),
    tool("update_reservation_passengers", reservation_id=_TEXT, passengers=_PEOPLE),
    tool(
        "book_reservation",
        **dict.fromkeys(("user_id", "origin", "destination", "flight_type", "cabin", "insurance"), _TEXT),
        **_BAGS,
        flights=_FLIGHTS,
        passengers=_PEOPLE,
        payment_methods={"type": "array", "items": record(payment_id=_TEXT, amount=_NUMBER)},
    ),
]
BAG_FEE, INSURANCE_FEE = 50, 30


class Airline:
    """The tools, on a private copy of each record that they touch."""

    def __init__(self, database: dict[str, dict[str, Record]]) -> None:
        self._database = database
        self._own: dict[str, dict[str, Record]] = {"users": {}, "reservations": {}}

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """The tool's result as JSON. A call that fails changes nothing, and its result starts "Error"."""
        if name not in (schema["function"]["name"] for schema in TOOLS):
            return f"Error: there is no tool {name}"
        before = deepcopy(self._own)
        try:
            return json.dumps(getattr(self, name)(**arguments))
        except (KeyError, TypeError, ValueError) as error:
            self._own = before
            return f"Error: not found: {error}" if isinstance(error, KeyError) else f"Error: {error}"

    def changes(self) -> list[str]:
        """What differs from the start, without the order in which it was done."""
        start = self._database["reservations"]
        changed = [
            _gist(reservation)
            for key, reservation in self._own["reservations"].items()
            if key not in start or _gist(reservation) != _gist(start[key])
        ]
        certificates = [
            [user["user_id"], method["amount"]]
            for user in self._own["users"].values()
            for key, method in user["payment_methods"].items()
            if key.startswith("certificate_new")
        ]
        return sorted(map(json.dumps, changed + certificates))

    def get_user_details(self, user_id):
        return self._get("users", user_id)

    def get_reservation_details(self, reservation_id):
        return self._get("reservations", reservation_id)

    def get_flight_status(self, flight_number, date):
        return self._database["flights"][flight_number]["dates"][date]["status"]

    def search_direct_flight(self, origin, destination, date):
        return [
            {key: value for key, value in flight.items() if key != "dates"} | {"date": date} | day
            for flight in self._database["flights"].values()
            if flight["origin"] == origin and destination in (None, flight["destination"])
            if (day := flight["dates"].get(date, {})).get("status") == "available"
        ]

    def search_onestop_flight(self, origin, destination, date):
        return [
            [first, second]
            for first in self.search_direct_flight(origin, None, date)
            for second in self.search_direct_flight(first["destination"], destination, date)
            if second["scheduled_departure_time_est"] >= first["scheduled_arrival_time_est"]
        ]

    def cancel_reservation(self, reservation_id):
        reservation = self.get_reservation_details(reservation_id)
        payments = reservation["payment_history"]
        payments += [{**payment, "amount": -payment["amount"]} for payment in payments]
        reservation["status"] = "cancelled"
        return reservation

    def send_certificate(self, user_id, amount):
        methods = self.get_user_details(user_id)["payment_methods"]
        methods[f"certificate_new{len(methods)}"] = {"source": "certificate", "amount": float(amount)}
        return "sent"

    def update_reservation_flights(self, reservation_id, cabin, flights, payment_id):
        reservation = self.get_reservation_details(reservation_id)
        seats, old = len(reservation["passengers"]), reservation["flights"]
        kept = {(leg["flight_number"], leg["date"]): leg for leg in old if cabin == reservation["cabin"]}
        new = [
            kept.get((leg["flight_number"], leg["date"])) or self._leg(leg, cabin, seats) for leg in flights
        ]
        reservation.update(flights=new, cabin=cabin)
        return self._charge(reservation, payment_id, (_fare(new) - _fare(old)) * seats)

    def update_reservation_baggages(self, reservation_id, total_baggages, nonfree_baggages, payment_id):
        reservation = self.get_reservation_details(reservation_id)
        fee = BAG_FEE * max(0, nonfree_baggages - reservation["nonfree_baggages"])
        reservation.update(total_baggages=total_baggages, nonfree_baggages=nonfree_baggages)
        return self._charge(reservation, payment_id, fee)

    def update_reservation_passengers(self, reservation_id, passengers):
        reservation = self.get_reservation_details(reservation_id)
        if len(passengers) != len(reservation["passengers"]):
            raise ValueError("the number of passengers differs")
        reservation["passengers"] = _people(passengers)
        return reservation

    def book_reservation(
        self,
        user_id,
        origin,
        destination,
        flight_type,
        cabin,
        flights,
        passengers,
        payment_methods,
        total_baggages,
        nonfree_baggages,
        insurance,
    ):
        legs = [self._leg(leg, cabin, len(passengers)) for leg in flights]
        each = _fare(legs) + INSURANCE_FEE * (insurance == "yes")
        due = each * len(passengers) + BAG_FEE * nonfree_baggages
        if due != sum(payment["amount"] for payment in payment_methods):
            raise ValueError(f"the payments must come to {due}")
        key = f"NEW{len(self._own['reservations']):03}"
        self._own["reservations"][key] = reservation = {
            "reservation_id": key,
            "user_id": user_id,
            "origin": origin,
            "destination": destination,
            "flight_type": flight_type,
            "cabin": cabin,
            "flights": legs,
            "passengers": _people(passengers),
            "payment_history": [],
            "created_at": "2024-05-15T15:00:00",
            "total_baggages": total_baggages,
            "nonfree_baggages": nonfree_baggages,
            "insurance": insurance,
        }
        for payment in payment_methods:
            self._charge(reservation, payment["payment_id"], payment["amount"], certificates=True)
        self.get_user_details(user_id)["reservations"].append(key)
        return reservation

    def _get(self, table: str, key: str) -> Record:
        if key not in self._own[table]:
            self._own[table][key] = deepcopy(self._database[table][key])
        return self._own[table][key]

    def _leg(self, wanted: Record, cabin: str, seats: int) -> Record:
        flight = self._database["flights"][wanted["flight_number"]]
        day = flight["dates"][wanted["date"]]
        if day["status"] != "available" or day["available_seats"][cabin] < seats:
            raise ValueError(f"{wanted['flight_number']} has no room on {wanted['date']}")
        leg = {key: flight[key] for key in ("flight_number", "origin", "destination")}
        return {**leg, "date": wanted["date"], "price": day["prices"][cabin]}

    def _charge(self, reservation: Record, payment_id: str, amount: int, certificates=False) -> Record:
        method = self._get("users", reservation["user_id"])["payment_methods"][payment_id]
        if method["source"] == "certificate" and not certificates:
            raise ValueError("a certificate cannot pay for a change")
        if "amount" in method:
            if method["amount"] < amount:
                raise ValueError(f"{payment_id} has too little on it")
            method["amount"] -= amount
        if amount:
            reservation["payment_history"].append({"payment_id": payment_id, "amount": amount})
        return reservation


def _fare(legs: list[Record]) -> int:
    return sum(leg["price"] for leg in legs)


def _people(passengers: list[Record]) -> list[Record]:
    return [{key: str(person[key]) for key in ("first_name", "last_name", "dob")} for person in passengers]


def _gist(reservation: Record) -> list[Any]:
    """The parts of a reservation that are graded."""
    if reservation.get("status") == "cancelled":
        return [reservation["reservation_id"], "cancelled", reservation["cabin"]]
    paid: Counter[str] = Counter()
    for payment in reservation["payment_history"]:
        paid[payment["payment_id"]] += payment["amount"]
    return [
        [reservation[key] for key in ("reservation_id", "cabin", "insurance", *_BAGS)],
        [[leg["flight_number"], leg["date"]] for leg in reservation["flights"]],
        sorted(list(person.values()) for person in reservation["passengers"]),
        sorted((method, float(amount)) for method, amount in paid.items() if amount),
    ]
