"""An ad server's side of clickscore: rank ads by bid x probability, with a deadline and a fallback.

Start `clickscore demo`, then: python examples/ad_server.py
"""

import argparse
import json
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

BIDS = {5: 0.40, 9: 1.10, 12: 0.75, 31: 0.90, 77: 0.25}  # ad id -> price of a click
USUAL_CLICK_RATE = 0.11


class Scorer:
    """Keeps its connection open: a new one would cost more than the scoring does."""

    def __init__(self, url, deadline_ms):
        self._deadline_ms = deadline_ms
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=deadline_ms / 1000)

    def probabilities(self, context, ads):
        """Never retries: by then the auction is over, and retries deepen an overload."""
        request = {"model": "demo", "context": context, "candidates": ads, "timeout_ms": self._deadline_ms}
        try:
            self._connection.request("POST", "/predict", json.dumps(request), {"Content-Type": "application/json"})
            reply = json.load(response := self._connection.getresponse())
            if response.status == 200:
                return reply["scores"], f"scored by {reply['model']} version {reply['version']}"
            cause = reply["detail"]
        except (OSError, HTTPException, ValueError) as error:
            self._connection.close()  # a late reply must not be taken for the next one's
            cause = error
        return [USUAL_CLICK_RATE] * len(ads), f"fallback to the usual click rate: {cause}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--deadline-ms", type=float, default=20)
    arguments = parser.parse_args()
    scores, how = Scorer(arguments.url, arguments.deadline_ms).probabilities(
        {"user_id": 17, "device": "phone"}, list(BIDS)
    )
    print(how, "  ad    bid  probability  expected", sep="\n")
    for value, ad, score in sorted(
        ((BIDS[ad] * score, ad, score) for ad, score in zip(BIDS, scores, strict=True)), reverse=True
    ):
        print(f"{ad:4}  {BIDS[ad]:5.2f}  {score:11.4f}  {value:8.4f}")


if __name__ == "__main__":
    main()
