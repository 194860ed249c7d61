"""Eighty sentence pairs, model-written for the zoo."""

from typing import NamedTuple


class Sentence(NamedTuple):
    english: str
    german: str

    @property
    def is_question(self) -> bool:
        return self.english.endswith("?")


# Of unequal lengths, so that every batch holds padding and needs a mask.
SENTENCES = [
    Sentence("The ferry leaves before the bakery opens.", "Die Fähre legt ab, bevor die Bäckerei öffnet."),
    Sentence("Who fed the goats?", "Wer hat die Ziegen gefüttert?"),
    Sentence("Our neighbour repairs old clocks in his kitchen.", "Unser Nachbar repariert in seiner Küche alte Uhren."),
    Sentence("Is the soup still warm?", "Ist die Suppe noch warm?"),
    Sentence("Snow blocked the road to the village for days.", "Schnee versperrte tagelang die Straße zum Dorf."),
    Sentence("Where did you leave the ladder?", "Wo hast du die Leiter gelassen?"),
    Sentence("She paints boats.", "Sie malt Boote."),
    Sentence("Why does the library close so early on Fridays?", "Warum schließt die Bibliothek freitags so früh?"),
    Sentence("The children built a bridge out of paper.", "Die Kinder bauten eine Brücke aus Papier."),
    Sentence("May I borrow your umbrella?", "Darf ich deinen Schirm ausleihen?"),
    Sentence("Nobody noticed that the lamp was broken.", "Niemand bemerkte, dass die Lampe kaputt war."),
    Sentence("How deep is this lake?", "Wie tief ist dieser See?"),
    Sentence("A fox sleeps under the shed.", "Ein Fuchs schläft unter dem Schuppen."),
    Sentence("When will the plums in your garden be ripe?", "Wann werden die Pflaumen in deinem Garten reif?"),
    Sentence("We missed the last train and walked home.", "Wir verpassten den letzten Zug und gingen zu Fuß heim."),
    Sentence("Which key opens the cellar?", "Welcher Schlüssel öffnet den Keller?"),
    Sentence("The kettle is empty.", "Der Wasserkocher ist leer."),
    Sentence("Did the parcel arrive this morning?", "Ist das Paket heute Morgen angekommen?"),
    Sentence(
        "My sister teaches chemistry at a small school.", "Meine Schwester unterrichtet Chemie an einer kleinen Schule."
    ),
    Sentence("What does this sign mean?", "Was bedeutet dieses Schild?"),
    Sentence("The storm tore two tiles off the roof.", "Der Sturm riss zwei Ziegel vom Dach."),
    Sentence("Can you hear the bells?", "Kannst du die Glocken hören?"),
    Sentence("He forgot his gloves on the bus.", "Er hat seine Handschuhe im Bus vergessen."),
    Sentence("How many chairs do we need for the party?", "Wie viele Stühle brauchen wir für die Feier?"),
    Sentence("Bees avoid the rain.", "Bienen meiden den Regen."),
    Sentence("Are these mushrooms poisonous?", "Sind diese Pilze giftig?"),
    Sentence(
        "The museum bought a map from the last century.", "Das Museum kaufte eine Karte aus dem letzten Jahrhundert."
    ),
    Sentence("Who left the window open all night?", "Wer hat das Fenster die ganze Nacht offen gelassen?"),
    Sentence("I need a sharper knife.", "Ich brauche ein schärferes Messer."),
    Sentence("Does this path lead to the harbour?", "Führt dieser Weg zum Hafen?"),
    Sentence("The doctor advised him to swim more often.", "Die Ärztin riet ihm, öfter zu schwimmen."),
    Sentence("Why is the dog barking?", "Warum bellt der Hund?"),
    Sentence("Our flight was cancelled because of the fog.", "Unser Flug wurde wegen des Nebels gestrichen."),
    Sentence("Have you watered the tomatoes?", "Hast du die Tomaten gegossen?"),
    Sentence("The choir rehearses on Tuesdays.", "Der Chor probt dienstags."),
    Sentence("Where can I buy stamps at this hour?", "Wo kann ich um diese Zeit Briefmarken kaufen?"),
    Sentence("They sold the farm and moved to the coast.", "Sie verkauften den Hof und zogen an die Küste."),
    Sentence("Is this seat free?", "Ist dieser Platz frei?"),
    Sentence("The bread smells of caraway.", "Das Brot riecht nach Kümmel."),
    Sentence("When does the market open in winter?", "Wann öffnet der Markt im Winter?"),
    Sentence("A crane lifted the piano onto the balcony.", "Ein Kran hob das Klavier auf den Balkon."),
    Sentence("Would you like some more tea?", "Möchtest du noch etwas Tee?"),
    Sentence("The ice is too thin.", "Das Eis ist zu dünn."),
    Sentence(
        "Which language do your grandparents speak at home?", "Welche Sprache sprechen deine Großeltern zu Hause?"
    ),
    Sentence("She found a coin between the pages.", "Sie fand eine Münze zwischen den Seiten."),
    Sentence("How long does the paint take to dry?", "Wie lange braucht die Farbe zum Trocknen?"),
    Sentence("The lift has been out of order since Monday.", "Der Aufzug ist seit Montag außer Betrieb."),
    Sentence("Whose bicycle is that?", "Wessen Fahrrad ist das?"),
    Sentence("Wild geese flew over the fields at dawn.", "Im Morgengrauen flogen Wildgänse über die Felder."),
    Sentence("Could you speak more slowly?", "Könnten Sie langsamer sprechen?"),
    Sentence("My watch has stopped.", "Meine Uhr ist stehen geblieben."),
    Sentence("What did the mechanic say about the brakes?", "Was hat der Mechaniker über die Bremsen gesagt?"),
    Sentence(
        "The mayor planted an oak in front of the station.", "Der Bürgermeister pflanzte eine Eiche vor dem Bahnhof."
    ),
    Sentence("Do cats dream?", "Träumen Katzen?"),
    Sentence("We share the rent equally.", "Wir teilen die Miete zu gleichen Teilen."),
    Sentence("Has anyone seen my reading glasses?", "Hat jemand meine Lesebrille gesehen?"),
    Sentence("The river rose by a metre overnight.", "Der Fluss stieg über Nacht um einen Meter."),
    Sentence("Shall we eat outside?", "Sollen wir draußen essen?"),
    Sentence(
        "His uncle collects stones from every country he visits.",
        "Sein Onkel sammelt Steine aus jedem Land, das er besucht.",
    ),
    Sentence("Why did you choose the green carpet?", "Warum hast du den grünen Teppich gewählt?"),
    Sentence("The candle went out.", "Die Kerze ging aus."),
    Sentence("How much does a ticket to the island cost?", "Wie viel kostet eine Fahrkarte zur Insel?"),
    Sentence("The pupils measured the height of the tower.", "Die Schüler maßen die Höhe des Turms."),
    Sentence("Are you afraid of spiders?", "Hast du Angst vor Spinnen?"),
    Sentence("This coat is far too heavy for spring.", "Dieser Mantel ist viel zu schwer für den Frühling."),
    Sentence("Who won the race?", "Wer hat das Rennen gewonnen?"),
    Sentence("The printer needs new ink.", "Der Drucker braucht neue Tinte."),
    Sentence("Will the shop deliver the wardrobe tomorrow?", "Wird das Geschäft den Schrank morgen liefern?"),
    Sentence(
        "After the concert we waited an hour for a taxi.", "Nach dem Konzert warteten wir eine Stunde auf ein Taxi."
    ),
    Sentence("Where do storks spend the winter?", "Wo verbringen Störche den Winter?"),
    Sentence("He whistles while he cooks.", "Er pfeift beim Kochen."),
    Sentence("Did she answer your letter?", "Hat sie deinen Brief beantwortet?"),
    Sentence("The old mill now houses a theatre.", "Die alte Mühle beherbergt heute ein Theater."),
    Sentence("Is there enough flour for two cakes?", "Ist genug Mehl für zwei Kuchen da?"),
    Sentence("My boots are wet.", "Meine Stiefel sind nass."),
    Sentence("What time does the sun set in June?", "Um wie viel Uhr geht die Sonne im Juni unter?"),
    Sentence("The shepherd counted his sheep twice.", "Der Schäfer zählte seine Schafe zweimal."),
    Sentence("Must we book a table?", "Müssen wir einen Tisch reservieren?"),
    Sentence("A narrow staircase leads up to the attic.", "Eine schmale Treppe führt zum Dachboden hinauf."),
    Sentence("How did the film end?", "Wie ging der Film aus?"),
]
