"""Another program that uses the same RabbitMQ."""

import kombu


class Outsider:
    """Looks at a fleet's default queue as any AMQP client would."""

    def __init__(self, fleet):
        self.connection = kombu.Connection(fleet.rabbit.url, transport_options={"confirm_publish": True})
        self.channel, self.prefix = self.connection.channel(), f"{fleet.settings['key_prefix']}."
        self.queue = self.prefix + "default"

    def state(self):
        """How many messages wait, and how many consumers."""
        return self.channel.queue_declare(self.queue, passive=True)[1:]

    def take(self):
        return self.channel.basic_get(self.queue, no_ack=True)

    def put(self, message):
        self.channel.basic_publish(message, routing_key=self.queue)
