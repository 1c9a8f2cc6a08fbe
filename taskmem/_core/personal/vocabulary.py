"""Word lists for recognising people's names and personal fields."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


GIVEN_NAMES = _words(
    """aarav aaron abdul adam adrian ahmed aisha akira alan albert alejandro alex alexander alexandra ali
    alice alicia amanda amelia amir amit amy ana andre andrea andreas andrew angela anita ann anna anne
    anthony antonio anya arjun arthur ashley ava barbara ben benjamin beth betty bill bob brandon brenda brian
    bruce camille carl carla carlos carmen carol caroline catherine charles charlie charlotte chen chloe chris
    christine christopher claire clara claudia cynthia dan dana daniel daniela dave david deborah deepak
    dennis diana diego dmitri donald donna dorothy douglas dylan edward elena eli elizabeth ella ellen emily
    emma eric erik erin ethan eva eve evelyn fatima felix fernando fiona francesca francisco frank fred
    gabriel gary george giulia giuseppe grace greg hana hannah hans harper harry hassan heather helen henry
    hiroshi hugo ian ibrahim igor ines ingrid irene isaac isabel isabella ivan jack jacob jake james jamie jan
    jane janet jason javier jean jeff jennifer jenny jeremy jessica jill jim joan joao joe johan john jonas
    jonathan jorge jose joseph joshua josé joyce juan judith judy julia julie justin karen karl kate katherine
    kathleen keith kelly ken kenji kenneth kevin kim kyle larry lars laura lauren leila lena leo liam lily
    linda lisa liz louis luca lucas lucia lucy luis lukas luke manuel marco marcus margaret maria marie mario
    mark marta martha martin mary mason matt matthew maya megan mei melissa mia michael michelle miguel mike
    mohamed mohammed monica muhammad nadia nancy natalia natalie nathan neha nicholas nick nicole nina noah
    nora olga oliver olivia omar oscar pablo pamela patricia patrick paul paula pedro peter philip pierre
    piotr pooja priya rachel rafael rahul raj ravi raymond rebecca ricardo richard rita rob robert roberto
    roger rohan ronald rosa ruth ryan sam samantha samuel sandra sanjay sara sarah scott sean sebastian sergei
    sharon simon sofia sophia sophie stefan stephanie stephen steve steven sue susan sven tara teresa thomas
    tim timothy tina tom tomas tony tyler valentina vera victor victoria vincent walter wei wendy william yara
    yuki yusuf zara zoe"""
)
ALSO_WORDS = _words(
    """an april art august baker bank banks bell best bill black bob book brown bush can case chase cook dawn
    day do eve field fisher ford fox frank free gold good grace grant gray green hall he hill hope hunt jack
    jan june key king lane law li long love ma major mark max may page park pat price ray read rice rich rob
    rose short small so stone sue sun swift test to user van wall ward west white will wood young"""
)
"""Names that in lower case are more likely an ordinary word."""
NOT_NAMES = _words(
    """a about admin afraid again agent all also an and any are assistant at back been but calling can card
    class code could credit customer dear doctor email everyone false fine for friday friend from gift glad
    going good guest happy has have hello here hi how i id in is it just last madam me member monday my name
    new no none not now null number of ok okay on optional or order our please ready really saturday sir so
    sorry still str string sunday support sure team text thank thanks that the there this thursday to true
    tuesday unknown us user very was we wednesday what when which who with world would yes you your zip"""
)
PEOPLE = _words(
    """applicant attendee beneficiary buyer caller candidate cardholder client contact customer driver
    employee guest holder member owner passenger patient payee payer people person profile recipient sender
    spouse student subscriber tenant traveler traveller user"""
)
PUBLIC = _words(
    """action airline airport amount api app balance branch brand budget cabin carrier category city class cmd
    code color column command commit content cost count country currency database date department description
    destination dir directory distance duration engine error event exit expression fee field file filename
    flight folder format framework function height image index item kind label language length level library
    limit line location membership message method mode model module offset option origin package page path
    pattern pid plan port price priority product provider province quantity query reason region repo revenue
    role route salary schema score script seed service sha size sku source sql state status subject sum
    summary table template text tier time timeout timestamp timezone title tool topic total train type unit
    uri url value variant version width year"""
)
"""A field whose name ends in one of these words holds nothing personal."""
SHARED_MAILBOXES = _words(
    "admin billing contact git hello help helpdesk info no-reply noreply privacy sales security support"
)
