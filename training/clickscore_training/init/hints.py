"""What a column's name suggests."""

import re

ID = {"id", "ids", "uid", "uuid", "key", "code", "hash", "ip", "zip", "postcode", "sku", "type", "category", "cate"}
QUANTITY = {
    *("num", "number", "count", "cnt", "total", "sum", "avg", "mean", "rate", "ratio", "ctr", "score", "rating"),
    *("price", "cost", "bid", "amount", "budget", "income", "age", "duration", "length", "size", "distance"),
    *("days", "hours", "minutes", "seconds", "ms", "views", "clicks", "impressions", "width", "height"),
}
LIST = {
    "tag",
    "tags",
    "ids",
    "list",
    "seq",
    "sequence",
    "history",
    "hist",
    "genres",
    "keywords",
    "categories",
    "interests",
}
TIME = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "at", "updated", "when", "epoch", "created"}
OF_A_PERSON = {"user", "signup", "sign", "joined", "registered", "registration", "birth", "born", "first", "last"}
POSITION = {"position", "pos", "slot", "rank"}
CONTEXT = {
    *("user", "userid", "uid", "visitor", "customer", "member", "session", "device", "os", "browser", "platform", "ip"),
    *("site", "app", "page", "publisher", "placement", "tab", "query", "country", "region", "city", "geo"),
    *("hour", "hourmin", "weekday", "day", "date", "age", "gender"),
}
CANDIDATE = {
    *("ad", "adid", "adgroup", "creative", "campaign", "advertiser", "item", "product", "offer"),
    *("video", "movie", "article", "brand", "author"),
}
OUTCOME = {
    *("like", "liked", "follow", "followed", "comment", "forward", "shared", "hate", "enter", "clicked"),
    *("conversion", "converted", "purchase", "purchased", "bought", "installed", "revenue"),
    *("conversions", "purchases", "landing", "dwell", "stay", "play", "watched", "nonclk"),
}


# A history's columns that are filled in when the next row arrives.
CLOSES_A_ROW = re.compile(
    r"(valid|effective|eff|row|record)[ _]?(to|until|end)|is[ _]?(current|latest)|current[ _]?(flag|ind)", re.IGNORECASE
)


def stem(name: str) -> str:
    """What a key's name says it is the key of: user, for user_id, userid and users."""
    return re.sub(r"[ _-]?(id|key)$", "", name.strip().casefold()).removesuffix("s")


def suggests(name: str, words: set[str]) -> bool:
    own = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return not words.isdisjoint(word.lower() for word in own)
