/* Whether what went into a template came out of it. A template may trim a text, escape it as JSON or take marks such as
 * <think> out of it, so a text counts as written if its words are there in order. */
#pragma once

#include "text/chat/turns.h"

#define CHAT_ABSENT SIZE_MAX

/* What the template left out of an assistant's turn, such as "the reasoning"; or NULL. Reasoning is only missed
 * `with_reasoning`, since templates take it out of earlier turns by design. */
const char *chat_turn_lack(const chat_format *format, const chat_input *chat, const chat_rendering *rendering,
                           size_t index, bool with_reasoning);

/* Where the text of a message that is not the assistant's ends in the rendering, or CHAT_ABSENT. `prompts` says how
 * that was rendered. */
size_t chat_message_end(const chat_format *format, const chat_input *chat, const chat_rendering *rendering,
                        size_t index, bool prompts);

/* The same for the names and descriptions of the tools. */
size_t chat_tools_end(const chat_format *format, const chat_input *chat, const chat_rendering *rendering);
