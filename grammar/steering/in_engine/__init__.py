"""The half of steering that reads the model's logits, and so runs in the engine. It never imports xgrammar.

A mask takes the likeliest allowed *token*, but we want the likeliest allowed *value*. `25` is a fine start for a year,
so a model that meant `25-03-2018` would be made to invent two more digits. Read `inquiry` first, and then `watcher`.

    inquiry         how this code asks the engine for passes and masks, and the revision that it ends in
    context         what the values of one answer, and the samples of one prompt, share
    watcher         sees each token, and hands it to one of the next two
    whole_values    numbers, dates, enums and the like, which `respelling` rewrites or `value` and `search` choose again
    dates           a date in another form, where the masks want ISO form
    sentences       a lone value, which the model would rather say in a sentence
    quotes          a quote that would leave the source, which `alignment` finds the nearest piece for
    free_strings    free text, where only escapes are corrected
    explanation     once the answer has ended: what was overruled, and the scores of a choice's options
"""
