"""A made-up airline database, with records shaped like those of tau2-bench's airline."""

import random
import string
from itertools import pairwise, permutations
from typing import Any

Record = dict[str, Any]
TODAY = "2024-05-15"
TIERS = ("regular", "silver", "gold")
CABINS = ("basic_economy", "economy", "business")
USERS, RESERVATIONS = 1000, 3000

_AIRPORTS = ("ATL", "BOS", "DEN", "DFW", "JFK", "LAX", "MIA", "ORD", "PHX", "SEA")
_FIRST_NAMES = ("Amara", "Bruno", "Carmen", "Dmitri", "Elena", "Farid", "Greta", "Hiro", "Imani", "Jonas")
_FIRST_NAMES += ("Keiko", "Luis", "Maya", "Nikhil", "Olga", "Pablo", "Rosa", "Samir", "Tessa", "Wei")
_LAST_NAMES = ("Abbott", "Bauer", "Castro", "Dubois", "Eriksen", "Fischer", "Gupta", "Haddad", "Ivanov")
_LAST_NAMES += ("Jensen", "Kimura", "Larsen", "Moreau", "Novak", "Okafor", "Petrov", "Rossi", "Tanaka")
_STREETS = ("Alder Street", "Harbor Road", "Juniper Lane", "Mill Avenue", "Orchard Drive")
_CITIES = (("Austin", "TX"), ("Columbus", "OH"), ("Denver", "CO"), ("Portland", "OR"), ("Tampa", "FL"))
_FARES = {"basic_economy": (50, 99), "economy": (100, 199), "business": (200, 499)}


def database(seed: int) -> dict[str, dict[str, Record]]:
    """The tables `flights`, `users` and `reservations`, each by id."""
    rng = random.Random(f"database {seed}")
    flights: dict[str, Record] = {}
    routes: dict[tuple[str, ...], list[Record]] = {}
    for route in permutations(_AIRPORTS, 2):
        for hour in rng.sample(range(5, 20), rng.randint(2, 4)):
            number = f"HAT{len(flights) + 1:03}"
            flights[number] = _flight(rng, number, route, hour)
            routes.setdefault(route, []).append(flights[number])
    users = {user["user_id"]: user for user in (_user(rng) for _ in range(USERS))}
    reservations = {}
    for user in rng.choices(list(users.values()), k=RESERVATIONS):
        reservation = _reservation(rng, user, routes)
        reservations[reservation["reservation_id"]] = reservation
        user["reservations"].append(reservation["reservation_id"])
    return {"flights": flights, "users": users, "reservations": reservations}


def _flight(rng: random.Random, number: str, route: tuple[str, ...], hour: int) -> Record:
    dates: dict[str, Record] = {}
    for date in (f"2024-05-{day:02}" for day in range(1, 31)):
        if date <= TODAY:
            dates[date] = {"status": "landed"}
        else:
            seats = {cabin: rng.randint(0, 20) for cabin in CABINS}
            prices = {cabin: rng.randint(*_FARES[cabin]) for cabin in CABINS}
            dates[date] = {"status": "available", "available_seats": seats, "prices": prices}
    return {
        "origin": route[0],
        "destination": route[1],
        "flight_number": number,
        "scheduled_departure_time_est": f"{hour:02}:00:00",
        "scheduled_arrival_time_est": f"{hour + rng.randint(1, 4):02}:00:00",
        "dates": dates,
    }


def _person(rng: random.Random) -> Record:
    dob = f"{rng.randint(1950, 2000)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    return {"first_name": rng.choice(_FIRST_NAMES), "last_name": rng.choice(_LAST_NAMES), "dob": dob}


def _user(rng: random.Random) -> Record:
    person = _person(rng)
    first, last = person["first_name"], person["last_name"]
    city, state = rng.choice(_CITIES)
    methods = {}
    for ending in rng.sample(range(1000, 10000), rng.randint(1, 5)):
        source = rng.choice(("credit_card", "credit_card", "gift_card", "certificate"))
        method: Record = {"source": source, "id": f"{source}_{rng.randrange(10**6, 10**7)}"}
        if source == "credit_card":
            method |= {"brand": rng.choice(("visa", "mastercard")), "last_four": str(ending)}
        else:
            method["amount"] = float(rng.randrange(50, 500, 50))
        methods[method["id"]] = method
    return {
        "user_id": f"{first}_{last}_{rng.randint(1000, 9999)}".lower(),
        "name": {"first_name": first, "last_name": last},
        "address": {
            "address1": f"{rng.randint(100, 999)} {rng.choice(_STREETS)}",
            "address2": f"Suite {rng.randint(100, 999)}",
            "city": city,
            "country": "USA",
            "state": state,
            "zip": str(rng.randint(10000, 99999)),
        },
        "email": f"{first}.{last}{rng.randint(1000, 9999)}@example.com".lower(),
        "dob": person["dob"],
        "payment_methods": methods,
        "saved_passengers": [_person(rng) for _ in range(rng.randint(1, 2))],
        "membership": rng.choice(TIERS),
        "reservations": [],
    }


def _reservation(rng: random.Random, user: Record, routes: dict[tuple[str, ...], list[Record]]) -> Record:
    origin, stop, destination = rng.sample(_AIRPORTS, 3)
    cabin, flight_type = rng.choice(CABINS), rng.choice(("one_way", "round_trip"))
    way = rng.choice(([origin, destination], [origin, stop, destination]))
    day = rng.randint(11, 25)
    legs = []
    for airports in [way, way[::-1]] if flight_type == "round_trip" else [way]:
        for route in pairwise(airports):
            leg = {"origin": route[0], "destination": route[1]}
            leg |= {"flight_number": rng.choice(routes[route])["flight_number"], "date": f"2024-05-{day}"}
            legs.append({**leg, "price": rng.randint(*_FARES[cabin])})
            day += 1
        day += 1
    companions = rng.choices(range(4), weights=(46, 33, 16, 5))[0]
    passengers = [{**user["name"], "dob": user["dob"]}, *(_person(rng) for _ in range(companions))]
    fare = sum(leg["price"] for leg in legs) * len(passengers)
    return {
        "reservation_id": "".join(rng.choices(string.ascii_uppercase + string.digits, k=6)),
        "user_id": user["user_id"],
        "origin": origin,
        "destination": destination,
        "flight_type": flight_type,
        "cabin": cabin,
        "flights": legs,
        "passengers": passengers,
        "payment_history": [{"payment_id": rng.choice(list(user["payment_methods"])), "amount": fare}],
        "created_at": f"2024-05-{rng.randint(1, 10):02}T{rng.randint(0, 23):02}:{rng.randint(0, 59):02}:00",
        "total_baggages": rng.choices(range(5), weights=(54, 22, 14, 6, 4))[0],
        "nonfree_baggages": 0,
        "insurance": rng.choice(("yes", "no")),
    }
