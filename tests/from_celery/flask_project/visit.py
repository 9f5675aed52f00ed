"""Places an order through the views, and prints what became of it."""

from shop import create_app

client = create_app().test_client()
placed = client.post("/orders", json=[1, 2, 3]).json
print(client.get(f"/orders/{placed['id']}").json)
