"""Model-written sentences for measuring how an embedder scores related and unrelated texts.

A line has two wordings of one request, with few words in common. The lines of a language are unrelated.
"""


def _pairs(lines: str) -> list[str]:
    return [text.strip() for line in lines.splitlines() for text in line.split("|")]


# Stores know their embedder by its vectors for the first two lines, so those must never change.
ENGLISH = _pairs(
    """My printer only produces blank pages. | Everything I print comes out empty.
    Schedule a meeting with the design team on Monday. | Put a Monday call with the designers in my calendar.
    Why is this SQL query so slow? | My database lookup takes ages to run.
    How much tax do I owe on rental income? | What are the taxes on money from letting a flat?
    I have had a sore throat for three days. | My throat has been hurting since the weekend.
    Find a cheap hotel near the beach. | Where can I stay by the sea on a budget?
    Error: permission denied while writing the file | The file could not be saved: access is forbidden
    Who painted the Mona Lisa? | Which artist made the Mona Lisa?
    The jacket I ordered is the wrong colour. | You sent me a coat in a different shade than I chose.
    Turn down the heating in the bedroom. | Make the bedroom cooler.
    Summarise this article about climate policy. | Give me the main points of the piece on warming laws.
    What do I need to bake a lemon cake? | Ingredients for a citrus sponge
    Undo my last git commit. | How can I revert the latest change in the repository?
    The user account is locked. | Too many failed logins have blocked this profile.
    Teach my puppy to sit. | How do I train a young dog?
    When does the last train to the airport leave? | Latest rail departure for the airport
    Play some quiet piano music. | Put on a calm classical playlist.
    Convert five miles to kilometres. | How many km is 5 mi?
    The tests fail after the upgrade. | Updating the dependencies broke the test suite.
    Draft a polite letter of resignation. | Help me write to my boss that I am quitting.
    What was the score in last night's football match? | Who won the soccer game yesterday?
    No seats are left for this concert. | Tickets for the show are sold out.
    Explain how vaccines work. | Why does a jab make you immune?
    Plot monthly sales as a bar chart. | Graph our revenue for each month."""
)
ABOUT_ABROAD = [
    "Spanish, French and German phrases",
    "Italian or Mexican dishes",
    "Flights: Madrid, Istanbul, Munich",
    "Names: Ahmed Kaya, Juan Silva",
]
"""English phrases that an embedder may mistake for another language."""
_OTHERS = """
    LATIN El bebé no para de llorar | Mi hijo pequeño sigue en llanto
    ¿Cuánto cuesta una bicicleta? | Dime el precio de la bici
    Tengo que ir al médico | Necesito que me vea un doctor
    Hace mucho frío aquí | Me estoy congelando

    LATIN Das Baby weint ständig | Mein Säugling schreit die ganze Zeit
    Was kostet ein Fahrrad? | Nenn mir den Preis für das Rad
    Ich muss zum Arzt | Ein Doktor soll mich untersuchen
    Hier ist es sehr kalt | Ich friere furchtbar

    LATIN Le bébé pleure sans cesse | Mon nourrisson est en larmes
    Combien coûte un vélo ? | Donne-moi le prix d'une bicyclette
    Je dois aller chez le médecin | Il faut qu'un docteur m'examine
    Il fait très froid ici | Je suis gelé

    LATIN Bebek durmadan ağlıyor | Küçük çocuğum gözyaşı içinde
    Bisiklet kaç para? | İki tekerleklinin fiyatını söyle
    Doktora gitmem lazım | Bir hekime görünmeliyim
    Burası çok soğuk | Donuyorum

    CYRILLIC Ребёнок всё время плачет | Мой малыш рыдает без конца
    Сколько стоит велосипед? | Назови цену байка
    Мне надо к врачу | Пусть меня осмотрит доктор
    Здесь очень холодно | Я ужасно замёрз

    GREEK Το μωρό κλαίει συνέχεια | Το βρέφος μου είναι όλο δάκρυα
    Πόσο κοστίζει ένα ποδήλατο; | Πες μου την τιμή του δίτροχου
    Πρέπει να πάω στον γιατρό | Χρειάζομαι ιατρική εξέταση
    Κάνει πολύ κρύο εδώ | Έχω παγώσει

    ARABIC الطفل يبكي طوال الوقت | رضيعي لا يتوقف عن الصراخ
    كم سعر الدراجة؟ | أخبرني بثمن العجلة الهوائية
    يجب أن أذهب إلى الطبيب | أحتاج أن يفحصني دكتور
    الجو بارد جدا هنا | أكاد أتجمد

    HEBREW התינוק בוכה כל הזמן | הפעוט שלי לא מפסיק לצרוח
    כמה עולים אופניים? | תגיד לי את המחיר של הדו-גלגלי
    אני צריך ללכת לרופא | דרושה לי בדיקה אצל דוקטור
    קר מאוד כאן | אני קופא

    DEVANAGARI बच्चा लगातार रो रहा है | मेरे शिशु के आँसू नहीं रुकते
    साइकिल कितने की है? | बाइक का दाम बताओ
    मुझे डॉक्टर के पास जाना है | किसी चिकित्सक से जाँच करानी होगी
    यहाँ बहुत ठंड है | मैं सर्दी से काँप रहा हूँ

    THAI ทารกร้องไห้ตลอดเวลา | ลูกน้อยน้ำตาไหลไม่หยุด
    จักรยานราคาเท่าไร | รถสองล้อขายกี่บาท
    ฉันต้องไปหาหมอ | อยากให้แพทย์ตรวจร่างกาย
    ที่นี่หนาวมาก | อากาศเย็นจนตัวสั่น

    HANGUL 아기가 계속 울어요 | 우리 애가 눈물을 그치지 않습니다
    자전거는 얼마인가요? | 바이크 가격을 알려줘
    병원에 가야 해요 | 의사의 진찰이 필요합니다
    여기 너무 추워요 | 몸이 얼 것 같습니다

    CJK 宝宝一直在哭 | 我家婴儿不停地流泪
    自行车多少钱？ | 告诉我脚踏车的价格
    我得去看医生 | 需要找大夫检查一下
    这里太冷了 | 我快冻僵啦

    CJK 赤ちゃんがずっと泣いています | うちの乳児の涙が止まらない
    自転車はいくらですか | バイクの値段を教えて
    医者に行かなければなりません | 病院で診察を受けたい
    ここはとても寒いです | 体が凍えそうだ"""


def languages_in(script: str) -> list[list[str]]:
    """Return the sample sentences of each language written in `script`, such as "LATIN".

    A script that has no samples gets the Hindi ones.
    """
    blocks = [block.split(maxsplit=1) for block in _OTHERS.split("\n\n")]
    return [_pairs(lines) for name, lines in blocks if name == script] or languages_in("DEVANAGARI")
