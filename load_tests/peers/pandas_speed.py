"""Seconds to read and encode a Criteo-shaped file with pandas and scikit-learn: pandas_speed.py LOG"""

import sys
import time
import warnings

import pandas as pd
from sklearn.preprocessing import KBinsDiscretizer, OrdinalEncoder

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    log = pd.read_csv(sys.argv[1], sep="\t", header=None, engine="pyarrow")
    numbers = KBinsDiscretizer(16, encode="ordinal").fit_transform(log.iloc[:, 1:14].fillna(-2))
    categories = OrdinalEncoder(dtype="int32").fit_transform(log.iloc[:, 14:].astype(object).fillna(""))
    assert len(numbers) == len(categories) == len(log)
    print(time.perf_counter() - started)
