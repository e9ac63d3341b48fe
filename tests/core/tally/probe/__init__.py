"""Gives the job `triton.say(word)` and `triton.probe`, once it imports Triton."""


def arm(runtime, settings):
    def say(word, sticky=False):
        log = runtime.log("words", "tally_{label}.jsonl", keep_last=settings["keep_last"])
        log.write({"word": word}, sticky)

    def ready(triton):
        if settings["mode"] == "broken":
            raise RuntimeError("the probe broke")
        triton.say, triton.probe = say, runtime

    runtime.when_imported("triton", ready)
    if settings["mode"] == "farewell":
        runtime.on_error(lambda error: say(f"error {error}"))
        runtime.on_exit(lambda: say("bye"))
