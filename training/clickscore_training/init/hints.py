"""Words that suggest what a column is, when its name holds one.

Adding a word to a set recognizes more columns, and mistakes those that use the word in another sense.
"""

import re

# An identifier or a code, and so a category even if it is written in digits.
ID = {"id", "ids", "uid", "uuid", "key", "code", "hash", "ip", "zip", "postcode", "sku", "type", "category", "cate"}
# A number whose size means something.
QUANTITY = {
    *("num", "number", "count", "cnt", "total", "sum", "avg", "mean", "rate", "ratio", "ctr", "score", "rating"),
    *("price", "cost", "bid", "amount", "budget", "income", "age", "duration", "length", "size", "distance"),
    *("days", "hours", "minutes", "seconds", "ms", "views", "clicks", "impressions", "width", "height"),
}
# Several values in one cell.
LIST = {
    *("tag", "tags", "ids", "list", "seq", "sequence", "history", "hist"),
    *("genres", "keywords", "categories", "interests"),
}
# A date or a time, even if it is written as a number.
TIME = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "at", "updated", "when", "epoch", "created"}
# A time in a user's life, and so not the impression's.
OF_A_PERSON = {"user", "signup", "sign", "joined", "registered", "registration", "birth", "born", "first", "last"}
# Where the ad was shown among others.
POSITION = {"position", "pos", "slot", "rank"}
# The same for all ads in a request.
CONTEXT = {
    *("user", "userid", "uid", "visitor", "customer", "member", "session", "device", "os", "browser", "platform", "ip"),
    *("site", "app", "page", "publisher", "placement", "tab", "query", "country", "region", "city", "geo"),
    *("hour", "hourmin", "weekday", "day", "date", "age", "gender"),
}
# About the ad.
CANDIDATE = {
    *("ad", "adid", "adgroup", "creative", "campaign", "advertiser", "item", "product", "offer"),
    *("video", "movie", "article", "brand", "author"),
}
# What an advertiser wants a click to lead to.
CONVERSION = {
    *("conversion", "conversions", "converted", "convert", "purchase", "purchases", "purchased", "buy", "bought"),
    *("install", "installed", "order", "ordered", "sale", "signup", "subscribed", "attributed"),
}
# Known only after the ad is shown.
OUTCOME = {
    *("like", "liked", "follow", "followed", "comment", "forward", "shared", "hate", "enter", "clicked"),
    *("conversion", "converted", "purchase", "purchased", "bought", "installed", "revenue"),
    *("conversions", "purchases", "landing", "dwell", "stay", "play", "watched", "nonclk"),
}


# A history's column that is filled in when the key's next row arrives, such as valid_to or is_current.
END_OF_VALIDITY = re.compile(
    r"(valid|effective|eff|row|record)[ _]?(to|until|end)|is[ _]?(current|latest)|current[ _]?(flag|ind)", re.IGNORECASE
)


def stem(name: str) -> str:
    """What a key's name says it is the key of: user, for user_id, userid and users."""
    return re.sub(r"[ _-]?(id|key)$", "", name.strip().casefold()).removesuffix("s")


def suggests(name: str, words: set[str]) -> bool:
    """Whether any word of a name is one of `words`. Words end at anything but a letter, and at camelCase capitals."""
    name_words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return not words.isdisjoint(word.lower() for word in name_words)
