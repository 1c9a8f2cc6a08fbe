from fixtures import *
from stores import *


def show(t, m):
    print("==", t, len(m.link.requests))
    for r in m.link.requests:
        print("  ", r.verb, str(r.body.get("where") or r.body.get("ids"))[:130], r.body.get("include"))
    m.link.requests.clear()


async def test_x(connect, network):
    from taskmem.testing import ScriptedChat

    w = connect(chat_client=ScriptedChat("- Track it. [1]"))
    for n in range(20):
        await w.scoped("ann").add_messages(
            exchange(f"My order {n} is late", "Track it"), outcome=True, verdict=True, episode_id=f"e{n}"
        )
    await w.scoped("ann").learn()
    await w.scoped("ann").remember("Orders ship on Monday.")
    network.pass_time()
    await w.count()
    r = connect()
    a = r.scoped("ann")
    await a.recall("My order 3 is late")
    show("first", r)
    await a.recall("My order 4 is late")
    show("second", r)
    await a.recall("My order 5 is late")
    show("third", r)
    await w.scoped("ann").add_messages(exchange("My order 55 is late", "Track it"), outcome=True)
    await a.recall("My order 55 is late")
    show("after write", r)
    await a.add_messages(exchange("My order 56 is late", "Track it"), outcome=True)
    show("add", r)
    await a.add_messages(exchange("My order 57 is late", "Track it"), outcome=True)
    show("add", r)
    await a.forget("e1")
    show("forget", r)
