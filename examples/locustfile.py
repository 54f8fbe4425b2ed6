from locust import between, task

from tidegauge import OpenAIUser


class Support(OpenAIUser):
    wait_time = between(0.2, 1)

    @task
    def ask_twice(self):
        messages = [{"role": "user", "content": "How do I reset my password?"}]
        answer = self.chat(messages, kind="question", max_tokens=40)
        if answer.ok:
            messages += [{"role": "assistant", "content": answer.text}, {"role": "user", "content": "Shorter."}]
            self.chat(messages, kind="follow-up", max_tokens=20)
