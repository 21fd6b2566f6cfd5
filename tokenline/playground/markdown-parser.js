// markdown-it, set up to keep the characters of code and formulas that a model writes in prose.
// CommonMark alone reads the stars of `(a+b)*(c+d)*(e+f)` as emphasis, and drops them.

import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

// Chinese, Japanese and Korean put no spaces around emphasis.
const CJK = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\uff00-\uffef]/u;
const BEFORE_A_WORD = /[\s([{"'“‘«—–*_~]/;
const AFTER_A_WORD = /[\s)\]}"'”’»—–*_~.,;:!?…-]/;
const START_OF_A_WORD = /[\p{L}\p{N}\p{So}\p{Cs}(["'“‘«¿¡`*_]/u;
const WORTH_ESCAPING = "*_`|#";

export const parser = new MarkdownIt({ html: false, linkify: true });
// An image becomes a link, so nothing is fetched. The other two rules hide what was written.
parser.disable(["image", "reference", "entity"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // `main.py` is no address
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url); // nor is the x of `f[i](x)`
parser.normalizeLinkText = (text) => text;

/** Lets emphasis begin only at the start of a word, and end only at the end of one. */
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const before = this.src[start - 1] ?? " ";
    const after = this.src[start + run.length] ?? " ";
    const isSingle = run.length === 1;
    const isDunder = !isSingle && this.src[start] === "_"; // as in `__init__`
    const followsGap = BEFORE_A_WORD.test(before) || CJK.test(before);
    const startsWord = isSingle ? START_OF_A_WORD.test(after) : after !== "/"; // as in `**/*.py`
    const endsWord = !isSingle || AFTER_A_WORD.test(after) || CJK.test(after);
    return {
      length: run.length,
      can_open: run.can_open && followsGap && startsWord && !isDunder,
      can_close: run.can_close && endsWord,
    };
  }
};

// The backslashes of `\(x\)` and `\\server` belong to the text.
parser.core.ruler.before("text_join", "keep_backslashes", ({ tokens }) => {
  for (const token of tokens.flatMap((block) => block.children ?? [])) {
    if (token.info === "escape" && !WORTH_ESCAPING.includes(token.content)) {
      token.content = token.markup;
    }
  }
});
