"""Splits text into words and keywords, in any language, for matching without a model.

The lists of function words are model-written. Stored vectors depend on every detail here.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import chain, pairwise
from math import sqrt
from string import ascii_letters, ascii_lowercase, digits

# Han, kana, Thai, Lao, Myanmar and Khmer: scripts in which spaces do not isolate words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff"
# Accents and vowel signs are not letters to `\w`, and would cut words into pieces.
_MARKS = "".join(char for char in map(chr, range(0x300, 0x1800)) if unicodedata.category(char)[0] == "M")
# Writers leave these in or out at will: soft hyphens, joiners, Hebrew and Arabic vowels, the dot of "İ".
_OPTIONAL = re.compile("[\xad\u0307\u0591-\u05bd\u05bf-\u05c2\u0640\u064b-\u065f\u0670\u200c\u200d]")
_RUN = re.compile(rf"[{UNSPACED}]+|(?:[^\W{UNSPACED}]++|[{_MARKS}])++")
_CHARACTER = re.compile(rf"[{UNSPACED}][{_MARKS}]*|.+")
# A recall may meet a hundred new texts, and a byte table is several times faster than a pattern.
_ASCII = bytes(ord(c.lower()) if c in ascii_letters + digits + "_" else 32 for c in map(chr, range(256)))
_ASCII_LETTERS = _ASCII.translate(bytes.maketrans(digits.encode() + b"_", b" " * 11))
_NOT_LETTERS = re.compile(r"[\d_]+")

_NEGATING_WORDS = (
    r"not|no|never|none|nor|cannot|without|avoid\w*|instead of|rather than",
    r"nunca|jam[aá]s|jamais|ning[uú]n[oa]?|tampoco|n[aã]o|nenhuma?|evit(?:a|e|ar|are|er|ez)|[ée]vite[rz]?",
    r"(?<!faux )(?-i:[Pp]as)|aucune?|au lieu de|e[nm] vez de|en lugar de|senza|nessun[oa]?|invece di",
    r"nichts?|kein(?:e[mnrs]?)?|niemals|ohne|vermeide\w*|anstatt|niet|geen|nooit|zonder|inte|ikke|aldrig",
    r"(?-i:[Nn]ie)|nigdy|bez|değil\w*|yok(?:tur)?|asla|olmadan|\w{2,20}(?:mayın|meyin|m[ıiuü]yor\w{0,6})",
    r"không|đừng|chưa|chẳng|tránh|tidak|bukan|jangan|tanpa|belum|hindari",
    r"не|нет|ни|нельзя|никогда|без|вместо|избега\w+|ні|немає|ніколи|δεν|μην?|όχι|χωρίς|ποτέ",
    r"و?(?:لا|لم|لن|ليست?|بدون|تجنب)|نیست|نکنید|نمی\w*|هرگز|نہیں|[וש]?(?:לא|אין)|בלי|ללא|אסור|אל(?= ת)",
    r"नहीं|न|मत|बिना|না|নয়|নেই|안|못|말고|마세요|마라",
    # English has these too, so they count only before a word that would not follow them there.
    r"(?<!\ba )(?-i:[Ss](?:in|em|ans))(?= (?!(?:of|and|or|is|to|in|the|cos|tax|theta|serif)\b)[^\W\d]{2})",
    r"non(?= (?:è|può|ha|ho|sono|[smtc]i|l[aeio]|posso|dev[eio]|vuole|voglio|piace|riesco|usa|mangia"
    r"|funziona|(?!\w*ware)\w{1,20}(?:are|ere|ire|iamo))\b)",
)
_NEGATING_PARTS = (
    r"n['’]t\b|[不没沒勿]|(?<![特区區分识識类類级級性告差个個])[别別](?![人的名墅に])|避免|禁止|[无無]法",
    r"(?<![少危])な(?:い|かった)|ません|ずに|않|없|아[니닙]|못[하해합했]|안[돼되됩]|금지|ไม่|อย่า(?!ง)|ห้าม",
)
NEGATION = re.compile(
    rf"\b(?<![{_MARKS}])(?:{'|'.join(_NEGATING_WORDS)})(?![\w{_MARKS}])|{'|'.join(_NEGATING_PARTS)}",
    re.IGNORECASE,
)
"""A word or an ending that negates. In Hindi, Japanese, Korean and Turkish it follows what it negates."""


def runs(text: str, *, letters_only: bool = False) -> list[str]:
    """Split a text into lower-case words, numbers and identifiers. Unspaced Chinese or Thai stays whole."""
    if text.isascii():
        return text.encode().translate(_ASCII_LETTERS if letters_only else _ASCII).decode().split()
    text = _OPTIONAL.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _RUN.findall(_NOT_LETTERS.sub(" ", text) if letters_only else text)


def words(text: str) -> list[str]:
    """Split a text into lower-case words, numbers and identifiers, and Chinese or Thai into characters."""
    found = runs(text)
    return found if text.isascii() else list(chain.from_iterable(map(_CHARACTER.findall, found)))


_ENGLISH = frozenset(
    runs(
        """an the and or but if of to in on at by for with from as is are was were be been am do does
        did have has had it its this that these those me my we our you your he she they them their his
        her can could would should will not no so than then there here about into also just please"""
    )
)
# Spanish, Portuguese, French, Italian, German, Dutch, Scandinavian, Polish, Turkish, Vietnamese, Indonesian.
_LATIN = frozenset(
    runs(
        """el la los una unos unas un del de en es está estoy esta este esto que qué cómo como cuál cuándo
        dónde por para mi mis tu su se lo le les pero muy más tengo tiene quiero quisiera necesito puedo puede
        puedes hacer hago dime ayuda ayúdame hola gracias todavía ya
        uma da dos das na em ao eu meu minha você não é foi tenho quero gostaria preciso posso pode fazer
        onde qual olá obrigado isso
        je tu il elle nous vous une des du au aux et est sont suis ai avez ce cette ces mon mes votre ne pas
        qui quel quelle où pourquoi dans sur avec moi veux voudrais peux peut pouvez dois faut besoin faire
        été plaît aidez bonjour merci
        gli di della nel che è sono ho mio questo questa perché vorrei voglio devo puoi ciao grazie
        ich sie wir der das dem ein eine einen einem einer und oder ist sind habe haben mein meine meinen
        meinem mir mich sich nicht kein keine wie wo warum wann zu für mit von auf bei im zum zur noch mehr
        bitte möchte muss kann können soll tun hilf hallo danke
        ik het een mijn niet zijn heb hoe wat waar waarom voor naar wil moet graag
        jag jeg och og att är det ett inte ikke mitt hur hvordan vad hvad på för och vill
        nie się jest jak czy mój moja moje mnie dla że gdzie dlaczego chcę mogę muszę proszę
        bir bu şu ve ile için bana benim mı mu mü miyim misin nasıl neden nerede hangi kadar yok değil lütfen
        istiyorum gerekiyor lazım etmek edin yardım merhaba teşekkürler
        tôi bạn mình của là và có không được bị cho với để này ở đâu gì sao nào làm thế thể muốn cần phải giúp
        vui lòng xin hãy một các đã đang vẫn chưa tại như cách
        saya aku anda yang ini itu ke dari untuk dengan tidak bisa sudah belum apa bagaimana kenapa mau ingin
        perlu tolong"""
    )
)
# These are English words, names or common abbreviations too, so they are no sign of another language.
_LATIN_OR_ENGLISH = frozenset(
    runs(
        """al con sin son las ha han hay si favor os um com sem ma sa par pour comment plus non per come mia
        dove fare die den man hat war dir er van met op dat dan kan min har till med mam ben var ada cara"""
    )
)
# Russian, Ukrainian, Greek, Arabic, Persian, Urdu, Hebrew, Hindi, Bengali, Korean.
_OTHER = frozenset(
    runs(
        """не ни на во со по за из от до для про при об но или если что чтобы как где когда почему какой какая
        какие это этот эта то так же ли бы уже ещё еще всё все мне меня мой моя моё мое мою мои моей моего мы
        нас вы вас вам ваш ты он она они его её их был была было будет есть нет да хочу хотел хотела нужно
        нужен нужна надо можно могу можете делать сделать пожалуйста помогите подскажите скажите расскажи
        расскажите здравствуйте привет спасибо
        як що чи де чому це та мені мене мій мої потрібно треба можна будь ласка допоможіть дякую
        το τα τη την της του των τον οι ένα μια και να θα δεν με σε στο στη στην στον στα για από που πώς τι
        γιατί πού είναι έχω μου σας αυτό θέλω μπορώ πρέπει χρειάζομαι παρακαλώ ευχαριστώ
        في من إلى الى على عن مع أن ان لا لم لن ما ماذا لماذا كيف أين متى هل هو هي هذا هذه أنا انا لي عندي لدي
        كان قد تم حتى بعد الآن أو أريد اريد أحتاج احتاج يمكن يمكنني أستطيع يجب أفعل فضلك ساعدني مرحبا شكرا
        به از در را با که این برای است می چطور چگونه چرا کنم خواهم لطفا
        میں ہے ہیں کا کی کے کو سے میرا میری مجھے نہیں کیا کیسے
        את של שלי על עם אני לי לא זה יש אין מה איך למה איפה האם רוצה צריך אפשר בבקשה שלום תודה
        का की के को से में पर ने और या तो भी ही तक है हैं हूँ हूं था थी हो रहा रही रहे गया गई गए नहीं मैं मुझे
        मेरा मेरी मेरे अपना अपनी अपने आप यह इस वह एक कोई क्या कैसे क्यों कहाँ कब कर करना करने करें करूँ लिए चाहिए
        चाहता चाहती सकता सकती सकते कृपया कीजिए दीजिए बताइए मदद अब अभी नमस्ते धन्यवाद
        আমি আমার আমাকে আপনি এই একটি এবং না কি কী কেন কিভাবে কীভাবে কোথায় জন্য থেকে করতে করুন চাই দয়া করে
        제 저 저는 제가 내 내가 이 그 좀 왜 안 못 수 어떻게 어떤 어디 어디에 아직 너무
        방법 법 안녕하세요 감사합니다"""
    )
)
# Where grammar is joined to its words: Chinese, Japanese, Korean and Thai. Japanese writes it in hiragana.
GRAMMAR = re.compile(
    "[的了是在我你您他她它们这那吗呢吧啊呀么怎什请个一有和就也都还很要想能会可以好不没为]"
    "|(?:教え|お願い|必要)(?=[ぁ-ん])|(?<=[\u30a0-\u9fff])[ぁ-ん]+|[ぁ-ん]+(?=[\u30a0-\u9fff])|です|ます|ください"
    "|(?:알려|도와|[싶있없않했됐었았]{1,2}|[하해합되돼됩입])?(?:주세요|습?니다|[나까가]요|[어아세]?요)(?![가-힣])"
    "|(?<=[가-힣])(?:[하되][고지는면]|해[야서]?|에[서게]?|으?로|[은는이가을를의도])(?![가-힣])"
    "|ฉัน|ผม|คุณ|ครับ|ค่ะ|คะ(?!แ)|หน่อย|ช่วย|กรุณา|ต้องการ|ต้อง|อยาก|อย่างไร|ยังไง|ทำไม|อะไร|ไหม|ไม่|ได้|ให้|ของ|ที่"
    "|การ|เป็น|จะ|และ|แล้ว|นี้|วิธี|บอก"
)
"""Particles, endings and courtesies."""

_SILENT_IN_ENGLISH = _ENGLISH.union(ascii_lowercase)
_SILENT_ELSEWHERE = _SILENT_IN_ENGLISH | _LATIN | _LATIN_OR_ENGLISH | _OTHER
_UNSPACED = re.compile(f"[{UNSPACED}]")
_PHRASE = re.compile(r"[^_{}\[\]<>=/\\@#|]{1,300}")
_ONLY_ENGLISH = _ENGLISH.union(runs("i how what who when where why which")) - {"no"}
# A word with an accent may be a name in an English text, so one alone proves nothing.
_ACCENTED = 0.75
_LEAST_SIGNS = 1 / 4


def content_words(text: str) -> set[str]:
    """The words of a text without its numbers, and without its language's articles, pronouns and the like."""
    words = set(runs(text, letters_only=True))
    return words - (_SILENT_ELSEWHERE if _foreign(words)[1] else _SILENT_IN_ENGLISH)


@lru_cache(maxsize=2048)
def foreign_script(text: str) -> tuple[str, float]:
    """Return the main script of a text's non-English words and their share of it, such as ("CJK", 0.8)."""
    return _foreign(set(runs(text, letters_only=True)))


def may_be_foreign(text: str) -> bool:
    """Whether the text is a short phrase with no plainly English word, such as "the" or "how"."""
    if not _PHRASE.fullmatch(text):
        return False
    words = set(runs(text, letters_only=True))
    return len(words) > 1 and words.isdisjoint(_ONLY_ENGLISH)


def has_english(text: str) -> bool:
    """Whether the text has a plainly English word, such as "the" or "how"."""
    return not _ONLY_ENGLISH.isdisjoint(runs(text, letters_only=True))


def _foreign(words: set[str]) -> tuple[str, float]:
    if "".join(words).isascii() and len(_LATIN & words) < 2:
        return "LATIN", 0.0
    sizes: defaultdict[str, float] = defaultdict(float)
    signs = english = 0.0
    for word in words:
        script = _script(word)
        sizes[script] += len(word) / 2 if _UNSPACED.match(word) else 1
        if script == "LATIN":
            signs += 1 if word in _LATIN else _ACCENTED * (not word.isascii())
            english += word in _ENGLISH
    total = sum(sizes.values())
    if signs <= max(1, english, _LEAST_SIGNS * sizes["LATIN"]):
        del sizes["LATIN"]
    return (
        (max(sorted(sizes), key=sizes.__getitem__), sum(sizes.values()) / total) if sizes else ("LATIN", 0.0)
    )


@lru_cache(maxsize=16_384)
def _script(word: str) -> str:
    name = unicodedata.name(word[0], "").partition(" ")[0]
    return "CJK" if name.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC")) else name


_STEM_CHARS = 5

# Korean has spaces, but joins its nouns into compounds as the unspaced scripts do.
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}\uac00-\ud7af]")
_EDGE = re.compile("(?<=[a-z])(?=[\uac00-\ud7af])")
_AROUND_ROOT = re.compile("^(?:[وبفك]?ال|لل|ו?ה)(?=..)|[اأإآويیىةءئؤוי]")
_KATAKANA = re.compile("[ァ-ー]+")
_CAMEL = re.compile("[A-Z](?<=[a-z][a-z].)(?=[a-z])")


@lru_cache(maxsize=2048)
def keywords(text: str) -> frozenset[str]:
    """Return the stems of a text's words, without numbers and words such as "the".

    Scripts without spaces, such as Chinese, give characters and pairs of characters instead.
    """
    found = subject_words(text)
    if "".join(found).isascii():
        return frozenset(map(_stem, found))
    return frozenset().union(*(characters(word) or [_stem(word)] for word in found))


@lru_cache(maxsize=1024)
def term_counts(text: str) -> Counter[str]:
    """Count each word stem in a text, or each pair of characters in Chinese and the like.

    The result is cached, so don't change it.
    """
    terms = (term for word in runs(text) for term in characters(word) or [_stem(word)])
    return Counter(term for term in terms if len(term) > 1)


def subject_words(text: str) -> set[str]:
    """Return a text's words without numbers and words such as "the". Names such as `getOrder` are split."""
    kept = content_words(_CAMEL.sub(lambda capital: " " + capital[0], text))
    if (joined := " ".join(kept)).isascii():
        return kept
    parts = GRAMMAR.sub(" ", _EDGE.sub(" ", joined)).split()
    return {word for word in parts if len(word) > 1 or _UNSPACED_LETTER.match(word)}


def characters(word: str) -> list[str]:
    """Return the characters, and their pairs, of text in a script without spaces. Other words give []."""
    if not _UNSPACED_LETTER.match(word):
        return []
    single = list(word) if word >= "\u3000" else words(word)  # The lower scripts have vowel signs.
    pairs = list(map("".join, pairwise(single)))
    # One Han character or Korean syllable has a meaning, but one Thai or kana letter has none.
    return [*pairs, *(each for each in single if each >= "\u3400" or not pairs)]


def fragments(text: str) -> dict[str, float]:
    """Split a text's words into pieces of a few characters, and return the weight of each piece.

    The pieces are hashed into a vector for text in a language that the embedder cannot read.
    """
    weights: dict[str, float] = {}
    for word in _KATAKANA.sub(r" \g<0> ", " ".join(subject_words(text) or runs(text))).split():
        pieces = characters(word)
        # A loanword in katakana is one word however long, and counts as a Han word of two characters does.
        size = 3 if _KATAKANA.fullmatch(word) else len(pieces) or 1
        pieces = pieces or _pieces(word)
        share = min(1.0, size / len(pieces)) ** 0.5
        for piece in pieces:
            weights[piece] = max(share, weights.get(piece, 0.0))
    return weights


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """The cosine of two sets of words: 0 for none in common, 1 for the same."""
    shared = len(first & second)
    return shared / sqrt(len(first) * len(second)) if shared else 0.0


@lru_cache(maxsize=16_384)
def _stem(word: str) -> str:
    return word.removesuffix("s")[:_STEM_CHARS]


def _pieces(word: str) -> list[str]:
    """Return letter groups that a word's inflections share: from its start, or an Arabic or Hebrew root."""
    if "\u05d0" <= word < "\u0700":
        root = _AROUND_ROOT.sub("", word) or word
        return [root[start : start + 2] for start in range(max(len(root) - 1, 1))]
    start = "<" + word[: _STEM_CHARS + 1]
    return [start[at : at + 3] for at in range(max(len(start) - 2, 1))]
