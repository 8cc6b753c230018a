from trainmark.tf_cnn.main import main

main()
