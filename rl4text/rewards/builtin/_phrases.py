# ruff: noqa: RUF001
"""The words by which the rules find their way in a text, as verbose patterns for `normalized` text.

They cover English, Chinese, Japanese, Korean, Russian, Arabic and Hindi. To add a language, extend each pattern.
"""

AND = r"(?:\b(?:and|и|और)\b|\bو|[和与及と])"
OR = r"(?:\b(?:or|или|либо|أو|او|या|अथवा)\b|或者?|还是|または|又は|또는)"

ANSWER = (
    r"(?:\banswers?\b|答案|答え|正解|解答|回答|[答选選](?=:)|정답|\bответ\b|\b(?:ال)?(?:[إا]جابة|جواب)\b|उत्तर|जवाब)"
)
IS = r"""(?:
    \b(?:is|are|(?:would|should|must|will|has\ to|seems\ to|appears\ to)\ be)\b
  | (?:应该|应|就)?[是为為选選] | [は은는] | \b(?:это|هي|هو|है)\b | [:=—–] | -(?=\ )
)"""
"""What stands between "the answer" and the answer."""

CORRECTION = r"""(?:
    \b(?:no(?=[,.!]|\ wait)|wait|actually|oops|sorry|correction|on\ second\ thought|нет|стоп|لا(?=,)|नहीं(?=,))\b
  | 不对|等等|更正|いや
)"""
WRONG = r"""(?:
    \b(?:wrong|incorrect|false|tempting|mistaken|misleading|distractor|worst|least|не(?:верн|правильн)\w*|गलत)\b
  | 错误|不正确|誤|間違
)"""
DOUBT = r"""(?:
    \b(?:if|might|may|could|some|many|another|second|next|common|popular|why|initially|thought(?!,)|если|अगर)\b
  | 如果|有人|もし
)"""
"""In its sentence, these make "the answer is" someone else's view, or a supposition."""

INEXACT = r"""(?:
    \b(?:not|than|least|most|negative|minus|sqrt|root\ of|half\ of|twice|up\ to|over|under|above|below)\b
  | \b(?:не|больше|меньше|минус|ليس|سالب)\b
  | 不是|不等于|[大小多少]于|至[少多]|超过|负|根号|分之|マイナス
)"""
"""Before a number, these make it another number, or none."""

SCALES = {
    word: 10**power
    for power, words in {
        2: "hundred",
        3: "thousand тыс тысяча тысячи тысяч ألف آلاف हजार",
        5: "lakh लाख",
        6: "million млн миллион миллиона миллионов مليون ملايين",
        7: "crore करोड़",
        9: "billion млрд миллиард миллиарда миллиардов مليار",
        12: "trillion",
    }.items()
    for word in words.split()
} | {"dozen": 12}
UNITS = {"%": "1e-2", "percent": "1e-2", "万": "1e4", "萬": "1e4", "亿": "1e8", "億": "1e8"}
"""Scales in which a question may ask for its answer, so that the ground truth may be given in them or not."""

CHOICE = r"(?:\b(?:option|choice|letter|вариант|الخيار)\b|选项|選項|選択肢|विकल्प)"
I_CHOOSE = (
    r"(?:\bI(?:'d|'ll|\ would|\ will)?\ (?:choose|pick|select|go\ with)\b|(?:故|应|所以|因此|我|本题|^)[选選][择擇]?)"
)
IS_RIGHT = r"(?:is\ (?:the\ )?(?:correct|right|best|answer)\b|是?正确|が正解|が正し|सही)"

STEP = r"""(?:
    \b(?:[Ss]tep|STEP|[Шш]аг|الخطوة|चरण)\ \d+ | \b\d+단계
  | (?:步骤|步驟|ステップ|手順)\ ?[\d一二三四五六七八九十]+ | 第[\d一二三四五六七八九十]+步
)"""
ORDINAL = r"""(?:
    (?: (?:First|Second|Third|Fourth|Fifth|Sixth|Seventh|Eighth|Ninth|Tenth)(?:ly)?|Next|Lastly|Finally
      | Во-первых|Во-вторых|В-третьих|Сначала|Затем|Наконец
      | (?:أول|ثاني|ثالث|أخير)(?:اً|ًا|ا) | (?:सबसे\ )?पहले|फिर|अंत\ में | 먼저|다음으로|마지막으로 )\b
  | 首先|其次|然后|接着|接下来|最后|まず|次に|最後に
)"""

GRADE = r"(?:\b(?:score|rating|оценка|الدرجة|التقييم)\b|评分|得分|分数|評価|評点|点数|점수|ग्रेड|अंक)"
"""What a judge may write in place of "Grade"."""
