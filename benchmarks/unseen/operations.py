"""Problems with Discrete actions, in counts and money."""

import functools
import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from unseen.problem import Problem


class Inventory(Problem):
    """Order 0 to 6 pallets each morning, which arrive that night.

    Observes integers: the units in stock, the weekday and the capacity, which never changes.
    Rewards are dollars a day, in the thousands.
    """

    horizon = 91
    PALLET, CAPACITY = 3000, 30_000
    DEMAND = (2000, 2000, 3000, 4000, 7000, 9000, 1000)
    MARGIN, HOLDING, DELIVERY = 0.6, 0.1, 900.0
    LEVELS = np.arange(0, CAPACITY + 1, 250)

    def __init__(self) -> None:
        self.observation_space = Box(0, np.array([self.CAPACITY, 6, self.CAPACITY]), dtype=np.int64)
        self.action_space = Discrete(7)

    def start(self) -> None:
        self.stock = int(self.np_random.integers(2000, 15_000))
        self.weekday = int(self.np_random.integers(7))

    def advance(self, action: int) -> float:
        demand = int(self.DEMAND[self.weekday] * self.np_random.gamma(16, 1 / 16))
        sold = min(demand, self.stock)
        left = self.stock - sold
        self.stock = min(left + self.PALLET * int(action), self.CAPACITY)
        self.weekday = (self.weekday + 1) % 7
        return self.MARGIN * sold - self.HOLDING * left - (self.DELIVERY if action else 0.0)

    def observe(self) -> np.ndarray:
        return np.array([self.stock, self.weekday, self.CAPACITY], np.int64)

    @classmethod
    @functools.cache
    def orders(cls) -> np.ndarray:
        """The best number of pallets, by dynamic programming: `[weekday, level]`."""
        factors = np.quantile(
            np.random.default_rng(0).gamma(16, 1 / 16, 20_000), np.arange(0.01, 1, 0.02)
        )
        stock, pallets = cls.LEVELS[:, None, None], np.arange(7)[:, None]
        worth, orders = np.zeros(len(cls.LEVELS)), np.zeros((7, len(cls.LEVELS)), int)
        for weekday in [*reversed(range(7))] * 5:
            left = np.maximum(stock - cls.DEMAND[weekday] * factors, 0)
            today = cls.MARGIN * (stock - left) - cls.HOLDING * left - cls.DELIVERY * (pallets > 0)
            options = (today + np.interp(left + cls.PALLET * pallets, cls.LEVELS, worth)).mean(-1)
            worth, orders[weekday] = options.max(-1), options.argmax(-1)
        return orders

    @classmethod
    def good_action(cls, obs: np.ndarray) -> int:
        stock, weekday, _ = obs
        return int(cls.orders()[weekday, abs(cls.LEVELS - stock).argmin()])


class Admission(Problem):
    """Refuse (0) or accept (1) each job offered to a cluster that cannot do them all.

    Observes the backlog and the job's length in seconds, and its fee in dollars. A job pays its
    fee less a refund for its wait, so rewards are near 1e-3. One job in 100 pays 30 times more.
    """

    horizon = 200
    SECONDS_BETWEEN_JOBS, MOST_BACKLOG = 1000.0, 40_000.0
    REFUND = 2e-7
    # Tuned: what a second of work must pay, with no backlog and for each second of backlog.
    RULE = (1.2e-6, 1.2e-10)

    def __init__(self) -> None:
        self.observation_space = Box(0, np.array([self.MOST_BACKLOG, 5000, 1], np.float32))
        self.action_space = Discrete(2)

    def start(self) -> None:
        self.backlog = self.np_random.uniform(0, 10_000)
        self.offer()

    def offer(self) -> None:
        length, fee, luck = self.np_random.random(3).tolist()
        self.length = 500 + 4500 * length
        self.fee = (1e-3 + 7e-3 * fee) * (30 if luck < 0.01 else 1)

    def advance(self, action: int) -> float:
        reward = 0.0
        if action and self.backlog + self.length <= self.MOST_BACKLOG:
            reward = self.fee - self.REFUND * self.backlog
            self.backlog += self.length
        self.backlog = max(self.backlog - self.np_random.exponential(self.SECONDS_BETWEEN_JOBS), 0)
        self.offer()
        return reward

    def observe(self) -> np.ndarray:
        return np.array([self.backlog, self.length, self.fee], np.float32)

    @classmethod
    def good_action(cls, obs: np.ndarray) -> int:
        backlog, length, fee = obs.tolist()
        base, slope = cls.RULE
        return int(fee - cls.REFUND * backlog > length * (base + slope * backlog))


class Maintenance(Problem):
    """Run a pump for a shift at full (0) or reduced (1) speed, or stop to service it (2).

    Observes two noisy signs of wear, vibration in m/s and the bearing's kelvin; the dollars that
    a full shift earns, near 1e3; and the rated rpm, which never changes. A worn pump may break,
    which is rare under a good policy and costs 20,000.
    """

    horizon = 200
    SERVICE, BREAKDOWN = 1500.0, 20_000.0
    # Tuned: the wear at which to service and to slow down, and how each rises with earnings.
    RULE = (0.675, 0.3, 0.45, 1.6)

    def __init__(self) -> None:
        self.observation_space = Box(0, np.inf, (4,), np.float32)
        self.action_space = Discrete(3)

    def start(self) -> None:
        self.wear = self.np_random.uniform(0, 0.4)
        self.earnings = self.np_random.uniform(400, 1600)

    def advance(self, action: int) -> float:
        earnings, self.earnings = self.earnings, self.np_random.uniform(400, 1600)
        if action == 2:
            self.wear = 0.0
            return -self.SERVICE
        output, strain = (1.0, 1.0) if action == 0 else (0.8, 0.3)
        if self.np_random.random() < strain / (1 + math.exp(12 * (1 - self.wear))):
            self.wear = 0.0
            return -self.BREAKDOWN
        self.wear += strain * self.np_random.exponential(0.05)
        return output * earnings

    def observe(self) -> np.ndarray:
        first, second = self.np_random.normal(self.wear, 0.04, 2).tolist()
        return np.array([2e-3 + 4e-3 * first, 330 + 20 * second, self.earnings, 11_500], np.float32)

    @classmethod
    def good_action(cls, obs: np.ndarray) -> int:
        vibration, kelvin, earnings, _ = obs.tolist()
        wear = ((vibration - 2e-3) / 4e-3 + (kelvin - 330) / 20) / 2
        service, service_slope, slow, slow_slope = cls.RULE
        premium = earnings / 1000 - 1
        if wear > service + service_slope * premium:
            return 2
        return int(wear > slow + slow_slope * premium)
