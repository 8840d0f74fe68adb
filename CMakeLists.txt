# Builds the native tests and compile_commands.json. The Python modules are built by setup.py.
cmake_minimum_required(VERSION 3.20)
project(ckpt_fast CXX)
enable_testing()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
option(REQUIRE_EMULATORS "Fail if the NEON and pre-AVX tests cannot run" OFF)

file(GLOB ENGINE CONFIGURE_DEPENDS csrc/cpu/*.cpp)
list(FILTER ENGINE EXCLUDE REGEX "bindings")
file(GLOB HEADERS CONFIGURE_DEPENDS csrc/*/*.h tests/native/*.h)
set(ENGINE_TEST ${CMAKE_SOURCE_DIR}/tests/native/engine_test.cpp)
set(FLAGS -ffp-contract=off -pthread -Wall -Wextra -Werror -Wno-psabi -I${CMAKE_SOURCE_DIR}/csrc)
set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(${FLAGS})
add_link_options(-pthread)

add_library(sanitized_engine STATIC ${ENGINE})
target_compile_options(sanitized_engine PUBLIC -O1 -g1 -DCKPT_QUICK_BUILD ${SANITIZERS})
target_link_options(sanitized_engine PUBLIC ${SANITIZERS})

add_executable(engine_sanitized ${ENGINE_TEST})
target_link_libraries(engine_sanitized sanitized_engine)
add_test(NAME sanitized COMMAND engine_sanitized)

# Each emulated run must print the same digest of its results as the run on this processor.
add_executable(engine_optimized ${ENGINE} ${ENGINE_TEST})
target_compile_options(engine_optimized PRIVATE -O3)
function(add_emulated_test name isa command)
  set(native "$<TARGET_FILE:engine_optimized>")
  add_test(NAME ${name} COMMAND sh -c
    "a=$(${native}) && b=$(${command} ${isa}) && echo $a $b && test \"$a\" = \"$b\"")
endfunction()

find_program(QEMU_X86 qemu-x86_64)
find_program(QEMU_ARM qemu-aarch64)
find_program(ARM_CXX aarch64-linux-gnu-g++)
if(QEMU_X86 AND QEMU_ARM AND ARM_CXX AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_emulated_test(pre_avx portable "${QEMU_X86} -cpu Nehalem $<TARGET_FILE:engine_optimized>")
  add_custom_command(
    OUTPUT engine_neon
    COMMAND ${ARM_CXX} -std=c++17 -O3 -static ${FLAGS} ${ENGINE} ${ENGINE_TEST} -o engine_neon
    DEPENDS ${ENGINE} ${ENGINE_TEST} ${HEADERS})
  add_custom_target(neon ALL DEPENDS engine_neon)
  add_emulated_test(neon neon "${QEMU_ARM} ./engine_neon")
elseif(REQUIRE_EMULATORS AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "Install qemu-user and g++-aarch64-linux-gnu")
else()
  message(NOTICE "Skipping the NEON and pre-AVX tests: they need qemu-user and g++-aarch64-linux-gnu")
endif()

add_executable(gpu_body tests/native/gpu_body_test.cpp tests/native/emulator.cpp)
target_link_libraries(gpu_body sanitized_engine)
add_test(NAME gpu_body COMMAND gpu_body)

# These need a compiler but no GPU. The flags are the ones that users' builds get.
find_program(NVCC nvcc)
find_package(Python3 COMPONENTS Interpreter)
if(NVCC AND Python3_FOUND)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -c
      "import runpy; print(*runpy.run_path('ckpt_fast/engine/cuda/toolchain.py')['NVCC_FLAGS'], sep=';', end='')"
    WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} OUTPUT_VARIABLE NVCC_FLAGS COMMAND_ERROR_IS_FATAL ANY)
  set(COMPILE ${NVCC} ${NVCC_FLAGS} -Werror all-warnings -I${CMAKE_SOURCE_DIR}/csrc
      ${CMAKE_SOURCE_DIR}/csrc/cuda/kernel.cu)
  foreach(arch 80 90 100)
    add_test(NAME no_spills_sm_${arch} COMMAND ${COMPILE} -c -o sm_${arch}.o -arch=sm_${arch}
      -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
  endforeach()
else()
  message(NOTICE "Skipping the CUDA compile checks: nvcc is not on PATH")
endif()
