"""The time-of-use electricity tariff of `Battery` and `Thermostat`."""

import numpy as np

HOURS_PER_DAY = 24
PRICES_IN_CENTS = (8, 7, 7, 7, 7, 8, 12, 18, 20, 16, 13, 11, 10, 10, 11, 13, 18, 26, 30, 27, 20, 14, 11, 9)
TARIFF = np.array(PRICES_IN_CENTS) / 100  # the price per kWh, by hour of the day
