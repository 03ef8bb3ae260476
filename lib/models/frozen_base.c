#include "models/frozen_base.h"

#include "formats/quantized/files.h"
#include "formats/quantized/four_bit.h"

static const char *kind_of(dtype type) {
    return type == DTYPE_MXFP4 ? "mxfp4" : type == DTYPE_FP4 ? "fp4" : "nf4";
}

static void list_views(model_source *source, const model_architecture *architecture, const tensor_store *files) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    source->quantized_views = json_object();
    EACH (view, &outline->parameters.views) {
        const stored_tensor *stored = model_find_tensor(architecture, files, view->base_name);
        if (!stored || !tensor_is_quantized(files, stored))
            continue;
        const dtype type = tensor_block_type(files, stored);
        json_object_set_new(source->quantized_views, view->base_name, json_string(dtype_name(type)));
        if (!source->filed_as || dtype_is_four_bit(type))
            source->filed_as = kind_of(type);
    }
    model_free(outline);
}

bool frozen_base_survey(model_source *source, const model_architecture *architecture, error *err) {
    tensor_store *files;
    if (!source->base.has_weights)
        return true;
    /* Other faults of the files are for loading to report, since some commands never read them. */
    if (!tensor_store_open(source->base.folder.text, &files, architecture->says_bnb ? err : &(error){0}))
        return !architecture->says_bnb;
    if (quantized_files_any(files))
        list_views(source, architecture, files);
    tensor_store_free(files);
    return true;
}

bool frozen_base_choose(model_source *source, const model_architecture *architecture, quantize_choice choice,
                        error *err) {
    const bool is_bnb = source->filed_as && !text_equal(source->filed_as, "mxfp4");
    if (is_bnb && choice != QUANTIZE_AUTO && (choice == QUANTIZE_NONE || !text_equal(source->filed_as, "nf4")))
        return fail(err, ERR_INPUT, "is %s, but the files of %s hold %s; leave it unset, or name the 16-bit model",
                    choice == QUANTIZE_NONE ? "none" : "nf4", source->base_name.text, source->filed_as);
    if (choice == QUANTIZE_NF4 && !architecture->has.linear_modules)
        return fail(err, ERR_INPUT, "is nf4, but a %s has no linear layers to quantize", architecture->family->type);
    const bool is_implied = source->adapter.base_is_nf4 || (architecture->says_bnb && !source->base.has_weights);
    source->to_nf4 = !is_bnb && (choice == QUANTIZE_AUTO ? is_implied : choice == QUANTIZE_NF4);
    return true;
}

static dtype float_type(const model_source *source, const model_architecture *architecture) {
    tensor_store *files;
    error ignored; /* loading will say it */
    if (!source->base.has_weights || !tensor_store_open(source->base.folder.text, &files, &ignored))
        return DTYPE_F32;
    bool seen[DTYPE_COUNT] = {0};
    for (size_t i = 0; i < tensor_store_count(files); i++) {
        const stored_tensor *stored = tensor_store_at(files, i);
        dtype type;
        const size_t axes = json_array_size(stored->shape); /* a layer's experts may be one stack of matrices */
        if ((axes == 2 || axes == 3) && stored->pieces.count && !stored->quantized &&
            !(architecture->wrapper && wrapper_is_tower(stored->name)) &&
            dtype_from_file_name(stored->pieces.items[0].type_name, &type))
            seen[type] = true;
    }
    tensor_store_free(files);
    return seen[DTYPE_F32] || seen[DTYPE_BF16] == seen[DTYPE_F16] ? DTYPE_F32
           : seen[DTYPE_BF16]                                     ? DTYPE_BF16
                                                                  : DTYPE_F16;
}

frozen_home frozen_base_home(const model_source *source, const model_architecture *architecture) {
    return (frozen_home){float_type(source, architecture), .to_nf4 = source->to_nf4,
                         .quantized_views = source->quantized_views};
}

file_path frozen_base_describe(const model_source *source) {
    if (source->to_nf4 && source->filed_as)
        return path_format("quantized to nf4, with its experts in %s", source->filed_as);
    return source->filed_as ? path_format("in %s, as its files have it", source->filed_as)
                            : path_format("%s", source->to_nf4 ? "quantized to nf4" : "");
}
