# Warnings for our own targets. CMAKE_COMPILE_WARNING_AS_ERROR=ON makes them errors.
function(cuembed_set_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-Wall;-Wextra>"
    "$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-Xcompiler=-Wall,-Wextra>")
endfunction()
