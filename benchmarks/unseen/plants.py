"""Problems with Box actions, in physical units."""

import functools
import math
import statistics
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from unseen.problem import Problem, clip


class Thermostat(Problem):
    """Set a heater's watts every quarter of an hour, to follow a setpoint that people change.

    Observes the room, the outdoors and the setpoint in kelvin, and the pressure in pascals, which
    is of no use. Rewards are minus the dollars that energy and discomfort cost.
    """

    horizon = 96
    SECONDS, MOST_WATTS = 900.0, 8000.0
    JOULES_PER_KELVIN, WATTS_PER_KELVIN = 2.5e6, 180.0
    PER_JOULE, PER_KELVIN = 3e-8, 0.2

    def __init__(self) -> None:
        self.observation_space = Box(0, np.inf, (4,), np.float32)
        self.action_space = Box(0, self.MOST_WATTS, (1,), np.float32)

    def start(self) -> None:
        self.room, self.setpoint = self.np_random.uniform(290, 296, 2).tolist()
        self.outdoors = self.np_random.uniform(265, 285)
        self.pressure = self.np_random.normal(101_325, 800)

    def advance(self, action: np.ndarray) -> float:
        watts = clip(float(action[0]), 0, self.MOST_WATTS)
        draught, weather, front = self.np_random.standard_normal(3).tolist()
        lost = self.WATTS_PER_KELVIN * (self.room - self.outdoors)
        self.room += (watts - lost) * self.SECONDS / self.JOULES_PER_KELVIN + 0.1 * draught
        discomfort = self.PER_KELVIN * abs(self.room - self.setpoint)
        self.outdoors += 0.3 * weather
        self.pressure += 20 * front
        if self.np_random.random() < 0.05:
            self.setpoint = self.np_random.uniform(290, 296)
        return -discomfort - self.PER_JOULE * watts * self.SECONDS

    def observe(self) -> np.ndarray:
        return np.array([self.room, self.outdoors, self.setpoint, self.pressure], np.float32)

    @classmethod
    def good_action(cls, obs: np.ndarray) -> np.ndarray:
        """The watts that reach the setpoint in one step."""
        room, outdoors, setpoint, _ = obs.tolist()
        watts = cls.WATTS_PER_KELVIN * (room - outdoors)
        watts += (setpoint - room) * cls.JOULES_PER_KELVIN / cls.SECONDS
        return np.array([clip(watts, 0, cls.MOST_WATTS)], np.float32)


class Battery(Problem):
    """Charge (positive watts) or discharge a battery each hour, to trade on the price of power.

    Observes a Dict: the charge in watt-hours, near 1e4; the price in dollars a watt-hour, near
    1e-4; and the hour. Rewards are dollars. In one hour of 100 the price is ten times higher.
    """

    horizon = 168
    CAPACITY, MOST_WATTS, EFFICIENCY = 20_000.0, 5000.0, 0.9
    PRICES = tuple(1e-4 * (1 - 0.4 * math.cos(math.pi * (hour - 4) / 12)) for hour in range(24))
    SPREAD, SPIKE_CHANCE, SPIKE = 0.3, 0.01, 10.0
    LEVELS = np.linspace(0, CAPACITY, 5)

    def __init__(self) -> None:
        self.observation_space = Dict(
            charge=Box(0, self.CAPACITY, (1,), np.float32),
            hour=Discrete(24),
            price=Box(0, np.inf, (1,), np.float32),
        )
        self.action_space = Box(-self.MOST_WATTS, self.MOST_WATTS, (1,), np.float32)

    def start(self) -> None:
        self.charge = self.MOST_WATTS * int(self.np_random.integers(5))
        self.hour = int(self.np_random.integers(24))
        self.quote()

    def quote(self) -> None:
        spike = self.SPIKE if self.np_random.random() < self.SPIKE_CHANCE else 1.0
        self.price = self.PRICES[self.hour] * self.np_random.lognormal(0, self.SPREAD) * spike

    def advance(self, action: np.ndarray) -> float:
        watts = clip(float(action[0]), -self.MOST_WATTS, self.MOST_WATTS)
        bought = clip(self.charge + watts, 0, self.CAPACITY) - self.charge
        reward = -self.price * bought * (1 if bought > 0 else self.EFFICIENCY)
        self.charge += bought
        self.hour = (self.hour + 1) % 24
        self.quote()
        return reward

    def observe(self) -> dict[str, Any]:
        return {
            "charge": np.array([self.charge], np.float32),
            "hour": np.int64(self.hour),
            "price": np.array([self.price], np.float32),
        }

    @classmethod
    def earned(cls, bought: np.ndarray, price: float | np.ndarray) -> np.ndarray:
        """The dollars from each change of charge, or -inf if an hour is too short for it."""
        dollars = -price * np.where(bought > 0, bought, cls.EFFICIENCY * bought)
        return np.where(abs(bought) <= cls.MOST_WATTS, dollars, -np.inf)

    @classmethod
    @functools.cache
    def worth(cls) -> np.ndarray:
        """What a charge will earn from an hour on, by dynamic programming: `[hour, level]`."""
        normal = statistics.NormalDist(0, cls.SPREAD)
        usual = np.exp([normal.inv_cdf((i + 0.5) / 50) for i in range(50)])
        factors = np.concatenate([usual, cls.SPIKE * usual])[:, None, None]
        chances = np.repeat([1 - cls.SPIKE_CHANCE, cls.SPIKE_CHANCE], 50) / 50
        bought = cls.LEVELS - cls.LEVELS[:, None]
        worth = np.zeros((24, len(cls.LEVELS)))
        for hour in [*reversed(range(24))] * 7:
            options = cls.earned(bought, cls.PRICES[hour] * factors) + worth[(hour + 1) % 24]
            worth[hour] = chances @ options.max(-1)
        return worth

    @classmethod
    def good_action(cls, obs: dict[str, Any]) -> np.ndarray:
        bought = cls.LEVELS - obs["charge"][0]
        options = cls.earned(bought, obs["price"][0]) + cls.worth()[(obs["hour"] + 1) % 24]
        return np.array([bought[options.argmax()]], np.float32)


class Reactor(Problem):
    """Set a stirred tank's feed in m³/s and its jacket's kelvin each minute.

    The reaction gives off heat. It is slow when cold and spoils the product when hot, and the
    strength of the feed drifts. Observes the reactant in the tank and in the feed in mol/m³, near
    1e4; the tank's kelvin; and its volume, which never changes. Rewards are dollars, near 1e3.
    """

    horizon = 100
    VOLUME, SECONDS, MOST_FEED = 12.0, 60.0, 0.06
    COLDEST, HOTTEST, FEED_KELVIN = 280.0, 380.0, 320.0
    COOLING, KELVIN_PER_MOL = 0.35, 0.008
    PRODUCT, REACTANT = 0.15, 0.08
    BEST_KELVIN = 357.0

    def __init__(self) -> None:
        self.observation_space = Box(0, np.inf, (4,), np.float32)
        low, high = np.array([[0, self.COLDEST], [self.MOST_FEED, self.HOTTEST]], np.float32)
        self.action_space = Box(low, high)

    def start(self) -> None:
        self.reactant = self.np_random.uniform(1000, 4000)
        self.strength = self.np_random.uniform(4000, 16_000)
        self.kelvin = self.np_random.uniform(330, 360)

    @classmethod
    def reacting(cls, reactant: float, kelvin: float) -> float:
        """The mol/m³ that react in one step."""
        return reactant * (1 - math.exp(-0.5 * math.exp(6000 * (1 / 350 - 1 / kelvin))))

    def advance(self, action: np.ndarray) -> float:
        feed, jacket = action.tolist()
        replaced = clip(feed, 0, self.MOST_FEED) * self.SECONDS / self.VOLUME
        reacted = self.reacting(self.reactant, self.kelvin)
        unspoilt = reacted / (1 + math.exp((self.kelvin - 368) / 4))
        reward = self.VOLUME * (self.PRODUCT * unspoilt - self.REACTANT * replaced * self.strength)
        heat, drift = self.np_random.standard_normal(2).tolist()
        self.reactant += replaced * (self.strength - self.reactant + reacted) - reacted
        self.kelvin += (
            self.KELVIN_PER_MOL * reacted
            + replaced * (self.FEED_KELVIN - self.kelvin)
            + self.COOLING * (clip(jacket, self.COLDEST, self.HOTTEST) - self.kelvin)
            + heat
        )
        self.strength = clip(self.strength + 600 * drift, 4000, 16_000)
        return reward

    def observe(self) -> np.ndarray:
        return np.array([self.reactant, self.strength, self.kelvin, self.VOLUME], np.float32)

    @classmethod
    def good_action(cls, obs: np.ndarray) -> np.ndarray:
        """Full feed, and the jacket that reaches a tuned temperature in one step."""
        reactant, _, kelvin, _ = obs.tolist()
        warming = cls.KELVIN_PER_MOL * cls.reacting(reactant, kelvin)
        warming += cls.MOST_FEED * cls.SECONDS / cls.VOLUME * (cls.FEED_KELVIN - kelvin)
        jacket = kelvin + (cls.BEST_KELVIN - kelvin - warming) / cls.COOLING
        return np.array([cls.MOST_FEED, clip(jacket, cls.COLDEST, cls.HOTTEST)], np.float32)
