"""Text: reading it, and turning it into token ids or frozen features.

A reader gives a data set whose splits hold `texts`. `load_dataset` then replaces those, by a backbone's features or
else by token ids, and `read_unlabelled` repeats that step on new texts. So nothing above `data` meets a text.

Token ids are int32 of shape (n, text_length), padded on the right. Their tokenizer is a vocabulary of the training
texts, unless the `model` setting is hf:OWNER/NAME[@REVISION], hf:FOLDER or a model's folder: then it is that model's,
with its special tokens. A model's builder learns all that it needs from the data set's `encoding`, which the model
file keeps:

    "text" in encoding          whether the data is text
    padding_of(encoding)        the id that pads, or None if the inputs are not a text's tokens (in `data.dataset`)
    vocabulary_of(encoding)     one more than the largest id that the tokenizer can give (likewise)
    encoding["tokenizer"]       has "length", and for a model's tokenizer its "model" (a hub id or a folder's full
                                path) and "revision" (the hub's commit, or a digest of the folder's tokenizer files)

The attention mask is `ids != padding`, and a batch may be cut to its longest text. A tokenizer that has no padding
token, such as GPT-2's, pads with its end token. Only a row made of an empty text at prediction can be all padding.
"""
