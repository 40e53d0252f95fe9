cmake_minimum_required(VERSION 3.21...4.1)
project(replaybank LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang"
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11))
    message(FATAL_ERROR
        "replaybank needs a C++20 compiler: GCC 11 or Clang 14, or a later one. Install one, and try again.\n"
        "  Debian and Ubuntu: sudo apt install g++\n"
        "  Fedora: sudo dnf install gcc-c++\n"
        "  macOS: xcode-select --install\n"
        "  Windows: Visual Studio's \"C++ Clang tools for Windows\"")
endif()

set(REPLAYBANK_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(REPLAYBANK_STRICT "Take every warning as an error" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_package(Python 3.10 COMPONENTS Interpreter Development.Module NumPy)
if(NOT Python_Development.Module_FOUND)
    message(FATAL_ERROR
        "replaybank needs the C headers of Python 3.10 or later. Install them, and try again.\n"
        "  Debian and Ubuntu: sudo apt install python3-dev\n"
        "  Fedora: sudo dnf install python3-devel")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# clang-cl takes GCC's options after a prefix.
function(add_options target scope)
    list(TRANSFORM ARGN PREPEND "$<$<BOOL:${MSVC}>:/clang:>")
    target_compile_options(${target} ${scope} ${ARGN})
endfunction()

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE cpp)
target_link_libraries(settings INTERFACE Threads::Threads)
target_compile_definitions(settings INTERFACE NOMINMAX)
# A fused multiply-add rounds differently, and every processor must give the same bytes.
add_options(settings INTERFACE -ffp-contract=off -fno-trapping-math)
if(REPLAYBANK_STRICT)
    add_options(settings INTERFACE -Wall -Wextra -Werror)
endif()
if(REPLAYBANK_SANITIZE)
    add_options(settings INTERFACE -fsanitize=${REPLAYBANK_SANITIZE} -fno-sanitize-recover=all -g1)
    target_compile_definitions(settings INTERFACE _GLIBCXX_ASSERTIONS)
    target_link_options(settings INTERFACE -fsanitize=${REPLAYBANK_SANITIZE})
endif()

# Only the code that gains from wider registers is compiled for each instruction set.
file(GLOB_RECURSE vector_code CONFIGURE_DEPENDS cpp/codec/*.cpp cpp/storage/layout.cpp cpp/storage/packing.cpp)
file(GLOB_RECURSE plain_code CONFIGURE_DEPENDS cpp/*.cpp)
list(REMOVE_ITEM plain_code ${vector_code})
list(FILTER plain_code EXCLUDE REGEX "/bindings/(module|processor)\\.cpp$")

nanobind_build_library(nanobind-static AS_SYSINCLUDE)
add_library(common OBJECT ${plain_code})
target_link_libraries(common PUBLIC settings nanobind-static)
target_include_directories(common SYSTEM PUBLIC ${Python_NumPy_INCLUDE_DIRS})
# Compiled as one file, they read their headers once, which is most of their time.
set_target_properties(nanobind-static common PROPERTIES UNITY_BUILD ON)

# As whole modules, no build can call another's copy of an inline function.
function(add_build name)
    nanobind_add_module(${name} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS cpp/bindings/module.cpp ${vector_code})
    target_link_libraries(${name} PRIVATE common)
    target_compile_definitions(${name} PRIVATE REPLAYBANK_MODULE=${name})
    add_options(${name} PRIVATE ${ARGN})
    if(REPLAYBANK_SANITIZE)
        add_options(${name} PRIVATE -O1)  # The codecs alone are too slow without it.
    endif()
    install(TARGETS ${name} LIBRARY DESTINATION replaybank/_core)
endfunction()

add_build(baseline)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" is_x86_64)
if(is_x86_64)
    add_build(x86_64_v3 -march=x86-64-v3)
endif()

Python_add_library(processor MODULE WITH_SOABI cpp/bindings/processor.cpp)
install(TARGETS processor LIBRARY DESTINATION replaybank/_core)
