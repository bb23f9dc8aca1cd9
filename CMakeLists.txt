# Builds the launcher, trilith's one piece of C. `pip install .` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.20...3.31)
project(trilith LANGUAGES C)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_launcher MODULE WITH_SOABI
                   launcher/accept.c launcher/driver.c launcher/formulas.c launcher/issue.c launcher/module.c)
set_target_properties(_launcher PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(_launcher PRIVATE -Wall -Wextra)
target_link_libraries(_launcher PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _launcher LIBRARY DESTINATION trilith/_runtime)

# The lit tests, on the checkout's sources. The interpreter needs trilith's dependencies, lit and filecheck.
add_custom_target(
  check-trilith
  COMMAND "${CMAKE_COMMAND}" -E env "PYTHONPATH=${PROJECT_SOURCE_DIR}/python"
          "${Python_EXECUTABLE}" -c "__import__('lit.main').main.main()"
          --succinct --verbose "--param=scratch=${PROJECT_BINARY_DIR}/lit" "${PROJECT_SOURCE_DIR}/test/lit"
  COMMENT "Running trilith's lit tests"
  USES_TERMINAL VERBATIM)
